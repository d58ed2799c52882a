"""Modules and models made of ops."""

from opsreg.nn.config import HSTUConfig
from opsreg.nn.embedding.collection import DynamicEmbeddingCollection
from opsreg.nn.embedding.optimizers import with_table_parameters
from opsreg.nn.embedding.tables import DynamicEmbedding
from opsreg.nn.equivariant.contraction import SymmetricContraction
from opsreg.nn.equivariant.geometry import Rotation, SphericalHarmonics
from opsreg.nn.equivariant.irreps import TransposeIrrepsLayout
from opsreg.nn.equivariant.polynomial import SegmentedPolynomial
from opsreg.nn.equivariant.products import (
    ChannelWiseTensorProduct,
    EquivariantLinear,
    FullyConnectedTensorProduct,
)
from opsreg.nn.layer import HSTULayer
from opsreg.nn.pages import PagePool
from opsreg.nn.pair.attention import PairBiasAttention
from opsreg.nn.pair.pairformer import PairformerBlock
from opsreg.nn.pair.triangle import TriangleAttention, TriangleMultiplication
from opsreg.nn.ranker import HSTURanker
from opsreg.nn.recommender import HSTURecommender
from opsreg.nn.retriever import HSTURetriever
from opsreg.nn.stack import HSTUStack, KVCache
from opsreg.nn.user_cache import HSTUUserCache

__all__ = [
    "ChannelWiseTensorProduct",
    "DynamicEmbedding",
    "DynamicEmbeddingCollection",
    "EquivariantLinear",
    "FullyConnectedTensorProduct",
    "HSTUConfig",
    "HSTULayer",
    "HSTURanker",
    "HSTURecommender",
    "HSTURetriever",
    "HSTUStack",
    "HSTUUserCache",
    "KVCache",
    "PagePool",
    "PairBiasAttention",
    "PairformerBlock",
    "Rotation",
    "SegmentedPolynomial",
    "SphericalHarmonics",
    "SymmetricContraction",
    "TransposeIrrepsLayout",
    "TriangleAttention",
    "TriangleMultiplication",
    "with_table_parameters",
]
