"""Modules and models made of ops."""

from opsreg.nn.config import HSTUConfig
from opsreg.nn.embedding.optimizers import with_table_parameters
from opsreg.nn.embedding.tables import DynamicEmbedding, DynamicEmbeddingCollection
from opsreg.nn.layer import HSTULayer
from opsreg.nn.pages import PagePool
from opsreg.nn.pair.attention import PairBiasAttention
from opsreg.nn.pair.pairformer import PairformerBlock
from opsreg.nn.pair.triangle import TriangleAttention, TriangleMultiplication
from opsreg.nn.ranker import HSTURanker
from opsreg.nn.retriever import HSTURetriever
from opsreg.nn.stack import HSTUStack, KVCache
from opsreg.nn.user_cache import HSTUUserCache

__all__ = [
    "DynamicEmbedding",
    "DynamicEmbeddingCollection",
    "HSTUConfig",
    "HSTULayer",
    "HSTURanker",
    "HSTURetriever",
    "HSTUStack",
    "HSTUUserCache",
    "KVCache",
    "PagePool",
    "PairBiasAttention",
    "PairformerBlock",
    "TriangleAttention",
    "TriangleMultiplication",
    "with_table_parameters",
]
