"""Modules and models made of ops."""

from opsreg.nn.config import HSTUConfig
from opsreg.nn.layer import HSTULayer
from opsreg.nn.ranker import HSTURanker
from opsreg.nn.retriever import HSTURetriever
from opsreg.nn.stack import HSTUStack, KVCache

__all__ = ["HSTUConfig", "HSTULayer", "HSTURanker", "HSTURetriever", "HSTUStack", "KVCache"]
