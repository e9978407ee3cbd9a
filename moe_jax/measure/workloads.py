"""Named workloads: DeepSeek-V3 and V2-Lite sizes for accelerators, and small ones for a CPU."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from moe_jax.measure.attention_cases import MlaAttention, PagedAttention
from moe_jax.measure.cases import (
    Case,
    ChooseExperts,
    Combine,
    Dispatch,
    GroupedMatmul,
    Matmul,
    MoeFfn,
    PostProjection,
    Recipe,
    Route,
)
from moe_jax.measure.compression_case import NsaCompress
from moe_jax.measure.sparse_attention_cases import NsaCompressedAttention, NsaSelectedAttention

T = TypeVar("T")

RECIPES = {
    "bf16": Recipe(),
    "int8": Recipe("int8"),
    "int8g128": Recipe("int8", 128, 128),
    "int4": Recipe("int4"),
    "int4g32": Recipe("int4", 32, 128),
}


def _ragged(count: int, low: int, high: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(0).integers(low, high + 1, count).tolist())


def _named(*cases: tuple[str, Case]) -> dict[str, Case]:
    return {f"{case.op}/{name}": case for name, case in cases}


def _each(
    recipes: str, name: str, case: Callable[..., Case], **sizes: Any
) -> list[tuple[str, Case]]:
    return [(f"{name}-{r}", case(**sizes, recipe=RECIPES[r])) for r in recipes.split()]


_ALL, _DENSE = " ".join(RECIPES), "bf16 int8 int8g128"
_V3: dict[str, Any] = {"hidden": 7168, "experts": 256, "top_k": 8}
_V3_SHARE = {**_V3, "experts": 32, "width": 2048}  # what one of eight devices holds
_V3_GATE_UP = {"depth": 7168, "columns": 4096}
_V3_ROUTER: dict[str, Any] = {"experts": 256, "top_k": 8, "num_groups": 8, "top_groups": 4}
_LITE: dict[str, Any] = {"hidden": 2048, "experts": 64, "top_k": 6}
_LITE_DOWN = {"depth": 1408, "columns": 2048}
_GRANITE: dict[str, Any] = {"heads": 16, "kv_heads": 8, "head_size": 64}
_NSA: dict[str, Any] = {"heads": 64, "kv_heads": 4, "head_size": 192, "value_size": 128}
_NSA_OPS = (PagedAttention, NsaCompressedAttention, NsaSelectedAttention)
_NSA_SIZES: dict[str, dict[str, Any]] = {
    "nsa-8x65536": {"lengths": (65536,) * 8},
    "nsa-prefill": {"lengths": (2048, 16384), "queries": 2048},
    "edge-decode": {"lengths": (1, 63, 0, 64, 65, 2700), "edge": True},
    "edge-prefill": {"lengths": (37, 100, 1300), "queries": 37, "edge": True},
}
_EDGE: dict[str, Any] = {"hidden": 416, "experts": 11, "top_k": 3, "edge": True}
_EDGE_MATRIX: dict[str, Any] = {"depth": 416, "columns": 200, "edge": True}

ACCELERATOR = _named(
    ("v3-128", Route(tokens=128, **_V3_ROUTER)),
    ("v3-4096", Route(tokens=4096, **_V3_ROUTER)),
    ("lite-1", Route(tokens=1, experts=64, top_k=6, scoring="softmax")),
    ("edge-259", Route(tokens=259, experts=160, top_k=6, num_groups=8, top_groups=3, edge=True)),
    ("v3-128", ChooseExperts(tokens=128, **_V3_ROUTER)),
    ("v3-4096", ChooseExperts(tokens=4096, **_V3_ROUTER)),
    *_each("int8g128", "v3-128", Dispatch, tokens=128, **_V3),
    *_each("int8", "v3-4096", Dispatch, tokens=4096, **_V3),
    *_each("bf16", "lite-1", Dispatch, tokens=1, **_LITE),
    *_each("int8g128", "edge-75", Dispatch, tokens=75, **_EDGE),
    ("v3-4096", Combine(tokens=4096, **_V3)),
    ("lite-32", Combine(tokens=32, **_LITE)),
    *_each(_DENSE, "v3-32", Matmul, rows=32, depth=7168, columns=18432),
    *_each(_DENSE, "v3-128", Matmul, rows=128, depth=7168, columns=18432),
    *_each(_DENSE, "lite-2048", Matmul, rows=2048, depth=2048, columns=10944),
    *_each(_ALL, "v3-32x4", GroupedMatmul, sizes=(4,) * 32, **_V3_GATE_UP),
    *_each(_ALL, "lite-ragged", GroupedMatmul, sizes=_ragged(64, 0, 96), **_LITE_DOWN),
    *_each(_ALL, "v3-8x4096", GroupedMatmul, sizes=(4096,) * 8, **_V3_GATE_UP),
    *_each("int8g128 int4g32", "edge-13", GroupedMatmul, sizes=(3, 0, 1, 9, 0), **_EDGE_MATRIX),
    *_each("bf16 int4", "edge-175", GroupedMatmul, sizes=(0, 37, 1, 0, 130, 7), **_EDGE_MATRIX),
    *_each("int8", "edge-518", GroupedMatmul, sizes=(259, 0, 258, 1), **_EDGE_MATRIX),
    *_each(_ALL, "v3-16", MoeFfn, tokens=16, **_V3_SHARE),
    *_each(_ALL, "lite-512", MoeFfn, tokens=512, width=1408, **_LITE),
    *_each(_ALL, "v3-2048", MoeFfn, tokens=2048, **_V3_SHARE),
    *_each("int8g128", "edge-13", MoeFfn, tokens=13, width=200, **_EDGE),
    ("lite-128x4096", MlaAttention(heads=16, lengths=(4096,) * 128)),
    ("v3-128x4096", MlaAttention(heads=128, lengths=(4096,) * 128)),
    ("v3-48x4096-page4096", MlaAttention(heads=128, lengths=(4096,) * 48, page_size=4096)),
    ("v3-1x32768", MlaAttention(heads=128, lengths=(32768,))),
    ("glm-ragged-2q", MlaAttention(heads=20, lengths=_ragged(64, 2, 8192), queries=2)),
    ("lite-prefill", MlaAttention(heads=16, lengths=_ragged(4, 1000, 4096), queries=1000)),
    ("v3-prefill", MlaAttention(heads=128, lengths=(512, 3000), queries=512)),
    ("lite-128x4096-int8", MlaAttention(heads=16, lengths=(4096,) * 128, int8_cache=True)),
    ("v3-128x4096-int8", MlaAttention(heads=128, lengths=(4096,) * 128, int8_cache=True)),
    ("v3-prefill-int8", MlaAttention(heads=128, lengths=(512, 3000), queries=512, int8_cache=True)),
    (
        "edge-decode-int8",
        MlaAttention(heads=20, lengths=(1, 63, 0, 64, 65, 700), edge=True, int8_cache=True),
    ),
    (
        "edge-prefill-int8",
        MlaAttention(heads=20, lengths=(37, 100, 300), queries=37, edge=True, int8_cache=True),
    ),
    ("edge-decode", MlaAttention(heads=20, lengths=(1, 63, 0, 64, 65, 700), edge=True)),
    ("edge-prefill", MlaAttention(heads=20, lengths=(37, 100, 300), queries=37, edge=True)),
    ("granite-ragged", PagedAttention(lengths=_ragged(64, 1, 4096), **_GRANITE)),
    ("granite-prefill", PagedAttention(lengths=(512, 3000), queries=512, **_GRANITE)),
    ("nsa-window", PagedAttention(lengths=_ragged(64, 1, 4096), window=512, **_NSA)),
    *((name, case(**sizes, **_NSA)) for case in _NSA_OPS for name, sizes in _NSA_SIZES.items()),
    ("keys-65536", NsaCompress(lengths=(65536,), width=192)),
    ("values-ragged", NsaCompress(lengths=_ragged(32, 1, 4096), width=128)),
    ("keys-decode", NsaCompress(lengths=(32, 0) * 32, width=192)),
    ("edge-keys", NsaCompress(lengths=(31, 0, 32, 2500, 47, 48, 999), width=192, edge=True)),
    ("edge-odd", NsaCompress(lengths=(6, 7, 0, 1300, 9), width=128, block=7, stride=3, edge=True)),
    *_each(_DENSE, "v3-32", PostProjection, tokens=32, heads=128, hidden=7168),
    *_each(_DENSE, "v3-128", PostProjection, tokens=128, heads=128, hidden=7168),
    *_each(_DENSE, "lite-2048", PostProjection, tokens=2048, heads=16, hidden=2048),
    *_each("int8", "edge-5", PostProjection, tokens=5, heads=20, value=256, hidden=200, edge=True),
)

_SMALL: dict[str, Any] = {"hidden": 1024, "experts": 16, "top_k": 4}
_SMALL_MATRIX = {"depth": 1024, "columns": 512}

CPU = _named(
    ("v3-64", Route(tokens=64, **_V3_ROUTER)),
    ("v3-64", ChooseExperts(tokens=64, **_V3_ROUTER)),
    *_each("int8g128", "small-64", Dispatch, tokens=64, **_SMALL),
    ("small-64", Combine(tokens=64, **_SMALL)),
    *_each("int8g128", "small-1", Matmul, rows=1, depth=2048, columns=2048),
    *_each("bf16", "small-64", Matmul, rows=64, **_SMALL_MATRIX),
    *_each("int8", "small-ragged", GroupedMatmul, sizes=_ragged(16, 0, 3), **_SMALL_MATRIX),
    *_each("int4g32", "small-1", MoeFfn, tokens=1, width=512, **_SMALL),
    *_each("int8g128", "small-64", MoeFfn, tokens=64, width=512, **_SMALL),
    ("lite-ragged", MlaAttention(heads=16, lengths=_ragged(4, 1, 1024))),
    ("lite-ragged-int8", MlaAttention(heads=16, lengths=_ragged(4, 1, 1024), int8_cache=True)),
    ("lite-prefill", MlaAttention(heads=16, lengths=(64, 200), queries=64)),
    ("small-ragged", PagedAttention(lengths=_ragged(4, 1, 1024), **_GRANITE)),
    ("small-prefill", PagedAttention(lengths=(64, 200), queries=64, **_GRANITE)),
    ("nsa-8192", NsaCompressedAttention(lengths=(8192,), **_NSA)),
    ("nsa-prefill", NsaCompressedAttention(lengths=(2048,), queries=16, **_NSA)),
    ("nsa-2048", NsaSelectedAttention(lengths=(2048,), **_NSA)),
    ("keys-ragged", NsaCompress(lengths=(31, 0, 3000, 1000), width=192)),
    *_each("int8", "lite-4", PostProjection, tokens=4, heads=16, hidden=2048),
)


def select(platform: str, patterns: Sequence[str]) -> dict[str, Case]:
    return matching(CPU if platform == "cpu" else ACCELERATOR, patterns)


def matching(available: Mapping[str, T], patterns: Sequence[str]) -> dict[str, T]:
    """The workloads whose names contain any of these globs; all, if there are none."""
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = fnmatch.filter(available, f"*{pattern}*")
        if not matches:
            raise ValueError(f"no workload matches {pattern!r}; there are {', '.join(available)}")
        chosen.update(matches)
    return {name: case for name, case in available.items() if name in chosen}
