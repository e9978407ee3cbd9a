"""Flax NNX layers: the parameters around moe-jax's operations."""

from moe_jax.nn.adapter_file import load_adapters, save_adapters
from moe_jax.nn.adapter_merging import merge_adapters
from moe_jax.nn.adapters import add_adapters
from moe_jax.nn.attention import Attention
from moe_jax.nn.indexer import Indexer
from moe_jax.nn.losses import balance_loss, cross_entropy
from moe_jax.nn.mla import MLA
from moe_jax.nn.moe import MoE, Router
from moe_jax.nn.nsa import NSA
from moe_jax.nn.rotary import Yarn

__all__ = [
    "MLA",
    "NSA",
    "Attention",
    "Indexer",
    "MoE",
    "Router",
    "Yarn",
    "add_adapters",
    "balance_loss",
    "cross_entropy",
    "load_adapters",
    "merge_adapters",
    "save_adapters",
]
