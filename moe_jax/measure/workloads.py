"""The catalogue: every named workload of `check`, `tune`, `bench` and the benchmarks."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from moe_jax.checkpoints.conversion import Recipe
from moe_jax.checkpoints.weights import Role, StoredWeight
from moe_jax.measure.attention_cases import MlaAttention, PagedAttention
from moe_jax.measure.cases import (
    Case,
    ChooseExperts,
    Combine,
    Dispatch,
    EvenMoeFfn,
    GroupedMatmul,
    Matmul,
    MoeFfn,
    PostProjection,
    Precision,
    Route,
)
from moe_jax.measure.dsa_cases import ChooseTokens, MlaSelectedAttention
from moe_jax.measure.gradient_cases import (
    MoeFfnBackward,
    MoeFfnKeeping,
    TransposedMatmul,
    WeightGradient,
)
from moe_jax.measure.model_trial import ModelStep
from moe_jax.measure.nsa_cases import NSA, NsaCompress, NsaCompressedAttention, NsaSelectedAttention
from moe_jax.measure.trial import OpTrial

T = TypeVar("T")


def _as_loaded(quantize: str) -> Precision:
    """Of `load`'s experts. Layers quantize activations in the groups of the weights they meet."""
    recipe = Recipe(np.dtype("bfloat16"), quantize, group_size=None)
    format = recipe.format_of(StoredWeight(None, "up", Role.EXPERTS, parts=[]))
    assert format is not None
    return Precision(format.kind, format.group_size, format.group_size)


INT8, INT4 = _as_loaded("int8"), _as_loaded("int4")
PRECISIONS = {
    "bf16": Precision(),
    "int8": Precision("int8"),
    "int8g32": INT8,
    "int8g128": Precision("int8", 128, 128),  # The TPU's dispatch kernel takes no smaller groups.
    "int4": Precision("int4"),
    "int4g32": INT4,
    "fp8": Precision("fp8", 128),
}


def _ragged(count: int, low: int, high: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(0).integers(low, high + 1, count).tolist())


def _named(*cases: tuple[str, Case]) -> dict[str, Case]:
    return {f"{case.op}/{name}": case for name, case in cases}


def _each(
    precisions: str, name: str, case: Callable[..., Case], **sizes: Any
) -> list[tuple[str, Case]]:
    return [(f"{name}-{r}", case(**sizes, precision=PRECISIONS[r])) for r in precisions.split()]


def _mla(
    name: str, case: Callable[..., Case] = MlaAttention, **sizes: Any
) -> list[tuple[str, Case]]:
    """In the engine's pages of 64 and in pages of 16, each with a float and an int8 cache."""
    return [
        (name + cache + pages, case(**sizes, int8_cache=bool(cache), page_size=page_size))
        for pages, page_size in _PAGES.items()
        for cache in ("", "-int8")
    ]


def _paged(
    name: str, case: Callable[..., Case] = PagedAttention, **sizes: Any
) -> list[tuple[str, Case]]:
    return [(name + p, case(**sizes, page_size=size)) for p, size in _PAGES.items()]


def _dsa(name: str, heads: int, index_heads: int, **sizes: Any) -> list[tuple[str, Case]]:
    return [
        *_paged(name, ChooseTokens, heads=index_heads, **sizes),
        *_mla(name, MlaSelectedAttention, heads=heads, **sizes),
    ]


def _adapted(rows: int) -> list[tuple[str, Case]]:
    """The products of experts with adapters: they take float rows and give float32."""
    sizes: dict[str, Any] = {"sizes": (rows,) * 64, "depth": 2048, "rows_dtype": "bfloat16"}
    wide = {**sizes, "columns": 1408, "out_dtype": "float32"}
    return [
        *_each(_LOADED, f"adapted-up-{rows}", GroupedMatmul, **wide),
        *_each(
            "int8g32 int4g32",
            f"adapted-down-{rows}",
            GroupedMatmul,
            **wide | {"rows_dtype": "float32"},
        ),
    ]


def _gradients(name: str, frozen: str, **sizes: Any) -> list[tuple[str, Case]]:
    """A product's two gradients in bfloat16, and the one that these frozen weights have."""
    return [
        *_each(f"bf16 {frozen}", name, TransposedMatmul, **sizes),
        *_each("bf16", name, WeightGradient, **sizes),
    ]


def _training(name: str, **sizes: Any) -> list[tuple[str, Case]]:
    ops = (MoeFfnKeeping, MoeFfnBackward)
    return [case for op in ops for case in _each(f"{_LOADED} fp8", name, op, **sizes)]


_PAGES = {"": 64, "-page16": 16}
_LOADED = "int8g32 int4g32 bf16"  # what `load` makes of a float checkpoint's experts
_ALL, _DENSE = f"{_LOADED} int8 int4 fp8", "int8g32 bf16 int8 fp8"
_FROZEN = "int8g32 int4g32 fp8"
_V3: dict[str, Any] = {"hidden": 7168, "experts": 256, "top_k": 8}
_V3_SHARE: dict[str, Any] = {**_V3, "experts": 32, "width": 2048}  # what one of eight devices holds
_V3_GATE_UP = {"depth": 7168, "columns": 4096}
_V3_ROUTER: dict[str, Any] = {"experts": 256, "top_k": 8, "num_groups": 8, "top_groups": 4}
_LITE: dict[str, Any] = {"hidden": 2048, "experts": 64, "top_k": 6}
_LITE_DOWN = {"depth": 1408, "columns": 2048}
_GRANITE: dict[str, Any] = {"heads": 16, "kv_heads": 8, "head_size": 64}
_GRANITE_SHARE = {**_GRANITE, "heads": 2, "kv_heads": 1}  # of one device in eight
_GLM: dict[str, Any] = {"heads": 20, "value": 256}
_HEAD: dict[str, Any] = {"depth": 2048, "columns": 102400, "out_dtype": "float32"}
_ROUTER_MATRIX: dict[str, Any] = {"depth": 7168, "columns": 256, "dtype": "float32"}
_SOFTMAX: dict[str, Any] = {"scoring": "softmax", "group_score": "max", "normalize": False}
_NSA_OPS = (PagedAttention, NsaCompressedAttention, NsaSelectedAttention)
_NSA_SIZES: dict[str, dict[str, Any]] = {
    "nsa-8x65536": {"lengths": (65536,) * 8},
    "nsa-prefill": {"lengths": (2048, 16384), "queries": 2048},
}
_NSA_EDGES: dict[str, dict[str, Any]] = {
    "edge-decode": {"lengths": (1, 63, 0, 64, 65, 2700), "edge": True},
    "edge-prefill": {"lengths": (37, 100, 1300), "queries": 37, "edge": True},
}
_EDGE: dict[str, Any] = {"hidden": 416, "experts": 11, "top_k": 3, "edge": True}
_EDGE_MATRIX: dict[str, Any] = {"depth": 416, "columns": 200, "edge": True}

_RULES: dict[str, dict[str, Any]] = {
    "v3": _V3_ROUTER,
    "kimi": {"experts": 384, "top_k": 8},
    "v2": {**_V3_ROUTER, **_SOFTMAX, "experts": 160, "top_k": 6, "top_groups": 3},
    "lite": {**_SOFTMAX, "experts": 64, "top_k": 6},
    "granite": {"experts": 32, "top_k": 8, "scoring": "softmax"},
}
_TOKENS = (4, 128, 2048)  # one in each of the dense products' regimes, on every chip

_EDGES = _named(
    *_each(_ALL, "edge-13", MoeFfn, tokens=13, width=200, **_EDGE),
    *_each(_LOADED, "edge-150", MoeFfn, tokens=150, width=200, **_EDGE),
    *_each(f"{_LOADED} fp8", "edge-1001", MoeFfn, tokens=1001, width=200, **_EDGE),
    *_mla("edge-decode", heads=20, lengths=(1, 63, 0, 64, 65, 700), edge=True),
    *_mla("edge-prefill", heads=20, lengths=(37, 100, 300), queries=37, edge=True),
    ("edge-2q", MlaAttention(heads=64, lengths=(2, 65, 700), queries=2, edge=True)),
    ("edge-259", Route(tokens=259, experts=160, top_k=6, num_groups=8, top_groups=3, edge=True)),
    ("edge-3", Route(tokens=3, experts=40, top_k=6, edge=True, **_SOFTMAX)),
    ("edge-3", ChooseExperts(tokens=3, **_V3_ROUTER, edge=True)),
    *_each("int8g32 int8g128", "edge-75", Dispatch, tokens=75, **{**_EDGE, "hidden": 384}),
    ("edge-75", Combine(tokens=75, **_EDGE)),
    *_each("int8g32 bf16 fp8", "edge-5", Matmul, rows=5, **_EDGE_MATRIX),
    *_each("int8g32 fp8", "edge-259", Matmul, rows=259, **_EDGE_MATRIX),
    *_each(_FROZEN, "edge-13", GroupedMatmul, sizes=(3, 0, 1, 9, 0), **_EDGE_MATRIX),
    *_each("bf16 int4", "edge-175", GroupedMatmul, sizes=(0, 37, 1, 0, 130, 7), **_EDGE_MATRIX),
    *_each("int8", "edge-518", GroupedMatmul, sizes=(259, 0, 258, 1), **_EDGE_MATRIX),
    *_each("int8g32 int8", "edge-5", PostProjection, tokens=5, **_GLM, hidden=200, edge=True),
    *_gradients("edge-259", "int8g32 fp8", sizes=259, **_EDGE_MATRIX),
    *_gradients("edge-1180", _FROZEN, sizes=(0, 637, 1, 0, 535, 7), **_EDGE_MATRIX),
    *_training("edge-1001", tokens=1001, width=200, **_EDGE),
    *_paged("edge-granite", lengths=(1, 63, 0, 64, 65, 700), edge=True, **_GRANITE),
    *((name, case(**sizes, **NSA)) for case in _NSA_OPS for name, sizes in _NSA_EDGES.items()),
    *_dsa("edge-decode", 20, 32, top_k=256, **_NSA_EDGES["edge-decode"]),
    *_dsa("edge-prefill", 20, 32, top_k=256, **_NSA_EDGES["edge-prefill"]),
    ("edge-keys", NsaCompress(lengths=(31, 0, 32, 2500, 47, 48, 999), width=192, edge=True)),
    ("edge-odd", NsaCompress(lengths=(6, 7, 0, 1300, 9), width=128, block=7, stride=3, edge=True)),
)

# For `check` and `tune`. Together these have every regime and form that the supported models use.
ACCELERATOR = _EDGES | _named(
    *(
        (f"{name}-{n}", Route(tokens=n, **rule))
        for name, rule in _RULES.items()
        for n in (128, 4096)
    ),
    ("lite-1", Route(tokens=1, **_RULES["lite"])),
    ("v3-128", ChooseExperts(tokens=128, **_V3_ROUTER)),
    ("v3-4096", ChooseExperts(tokens=4096, **_V3_ROUTER)),
    *_each("int8g32", "v3-128", Dispatch, tokens=128, **_V3),
    *_each("int8 int8g32 int8g128 bf16", "v3-4096", Dispatch, tokens=4096, **_V3),
    *_each("bf16", "lite-1", Dispatch, tokens=1, **_LITE),
    ("v3-4096", Combine(tokens=4096, **_V3)),
    ("lite-32", Combine(tokens=32, **_LITE)),
    *((f"lite-{n}-f32", Combine(tokens=n, dtype="float32", **_LITE)) for n in (32, 2048)),
    *_each(_DENSE, "v3-4", Matmul, rows=4, depth=7168, columns=18432),
    *_each(_DENSE, "v3-128", Matmul, rows=128, depth=7168, columns=18432),
    *_each(_DENSE, "lite-2048", Matmul, rows=2048, depth=2048, columns=10944),
    *(c for n in _TOKENS for c in _each("int8g32 bf16", f"head-{n}", Matmul, rows=n, **_HEAD)),
    *((f"router-{n}", Matmul(rows=n, **_ROUTER_MATRIX)) for n in (4, 128, 4096)),
    *_each(_ALL, "v3-32x4", GroupedMatmul, sizes=(4,) * 32, **_V3_GATE_UP),
    *_each(_ALL, "lite-ragged", GroupedMatmul, sizes=_ragged(64, 0, 96), **_LITE_DOWN),
    *_each(_ALL, "v3-8x4096", GroupedMatmul, sizes=(4096,) * 8, **_V3_GATE_UP),
    *(case for rows in (4, 48, 300) for case in _adapted(rows)),
    *_each(_LOADED, "lite-1", MoeFfn, tokens=1, width=1408, **_LITE),
    *_each(_ALL, "v3-16", MoeFfn, tokens=16, **_V3_SHARE),
    *_each(_ALL, "lite-512", MoeFfn, tokens=512, width=1408, **_LITE),
    *_each(_ALL, "v3-2048", MoeFfn, tokens=2048, **_V3_SHARE),
    *_gradients("lite-4096", "int8g32 fp8", sizes=4096, depth=2048, columns=10944),
    *_gradients("head-512", "int8g32", sizes=512, depth=2048, columns=102400, dy_dtype="float32"),
    *_gradients("lite-ragged", _FROZEN, sizes=_ragged(8, 0, 768) * 8, **_LITE_DOWN),
    *(
        ("router-4096", op(sizes=4096, **_ROUTER_MATRIX))
        for op in (TransposedMatmul, WeightGradient)
    ),
    *_training("lite-4096", tokens=4096, width=1408, **_LITE),
    *_mla("lite-128x4096", heads=16, lengths=(4096,) * 128),
    *_mla("v3-128x4096", heads=128, lengths=(4096,) * 128),
    ("v3-48x4096-page4096", MlaAttention(heads=128, lengths=(4096,) * 48, page_size=4096)),
    ("v3-1x32768", MlaAttention(heads=128, lengths=(32768,))),
    ("glm-ragged-2q", MlaAttention(heads=20, lengths=_ragged(64, 2, 8192), queries=2)),
    *_mla("lite-prefill", heads=16, lengths=_ragged(4, 1000, 4096), queries=1000),
    *_mla("v3-prefill", heads=128, lengths=(512, 3000), queries=512),
    *_paged("granite-ragged", lengths=_ragged(64, 1, 4096), **_GRANITE),
    *_paged("granite-prefill", lengths=(512, 3000), queries=512, **_GRANITE),
    ("granite-share-ragged", PagedAttention(lengths=_ragged(64, 1, 4096), **_GRANITE_SHARE)),
    ("granite-share-prefill", PagedAttention(lengths=(512, 3000), queries=512, **_GRANITE_SHARE)),
    ("nsa-window", PagedAttention(lengths=_ragged(64, 1, 4096), window=512, **NSA)),
    ("nsa-window-prefill", PagedAttention(**_NSA_SIZES["nsa-prefill"], window=512, **NSA)),
    *((name, case(**sizes, **NSA)) for case in _NSA_OPS for name, sizes in _NSA_SIZES.items()),
    *_dsa("v32-8x65536", 128, 64, lengths=(65536,) * 8),
    *_dsa("v32-prefill", 128, 64, lengths=(32768,), queries=512),
    ("keys-65536", NsaCompress(lengths=(65536,), width=192)),
    ("values-ragged", NsaCompress(lengths=_ragged(32, 1, 4096), width=128)),
    ("keys-decode", NsaCompress(lengths=(32, 0) * 32, width=192)),
    ("values-decode", NsaCompress(lengths=(32, 0) * 32, width=128)),
    *_each(_DENSE, "v3-32", PostProjection, tokens=32, heads=128, hidden=7168),
    *_each(_DENSE, "v3-128", PostProjection, tokens=128, heads=128, hidden=7168),
    *_each(_DENSE, "lite-2048", PostProjection, tokens=2048, heads=16, hidden=2048),
    *(
        case
        for n in _TOKENS
        for case in _each("int8g32 bf16", f"glm-{n}", PostProjection, tokens=n, hidden=2048, **_GLM)
    ),
)

_SMALL: dict[str, Any] = {"hidden": 1024, "experts": 16, "top_k": 4}
_SMALL_MATRIX = {"depth": 1024, "columns": 512}

CPU = _named(
    ("v3-64", Route(tokens=64, **_V3_ROUTER)),
    ("v3-64", ChooseExperts(tokens=64, **_V3_ROUTER)),
    *_each("int8g32", "small-64", Dispatch, tokens=64, **_SMALL),
    ("small-64", Combine(tokens=64, **_SMALL)),
    *_each("int8g32", "small-1", Matmul, rows=1, depth=2048, columns=2048),
    *_each("bf16", "small-64", Matmul, rows=64, **_SMALL_MATRIX),
    *_each("int8", "small-ragged", GroupedMatmul, sizes=_ragged(16, 0, 3), **_SMALL_MATRIX),
    *_each("int4g32", "small-1", MoeFfn, tokens=1, width=512, **_SMALL),
    *_each("int8g32", "small-64", MoeFfn, tokens=64, width=512, **_SMALL),
    ("lite-ragged", MlaAttention(heads=16, lengths=_ragged(4, 1, 1024))),
    ("lite-ragged-int8", MlaAttention(heads=16, lengths=_ragged(4, 1, 1024), int8_cache=True)),
    ("lite-prefill", MlaAttention(heads=16, lengths=(64, 200), queries=64)),
    ("small-ragged", PagedAttention(lengths=_ragged(4, 1, 1024), **_GRANITE)),
    ("small-prefill", PagedAttention(lengths=(64, 200), queries=64, **_GRANITE)),
    ("nsa-8192", NsaCompressedAttention(lengths=(8192,), **NSA)),
    ("nsa-prefill", NsaCompressedAttention(lengths=(2048,), queries=16, **NSA)),
    ("nsa-2048", NsaSelectedAttention(lengths=(2048,), **NSA)),
    ("v32-8192", ChooseTokens(heads=64, lengths=(8192,))),
    ("v32-prefill", ChooseTokens(heads=64, lengths=(4096,), queries=16)),
    ("v32-8192", MlaSelectedAttention(heads=128, lengths=(8192,))),
    ("keys-ragged", NsaCompress(lengths=(31, 0, 3000, 1000), width=192)),
    *_each("int8", "lite-4", PostProjection, tokens=4, heads=16, hidden=2048),
)

_POST: dict[str, Any] = {"hidden": 7168, "precision": PRECISIONS["int8"]}

# For `bench`, on any device.
BENCH = _named(
    ("1-token-int8", EvenMoeFfn(tokens=1, precision=INT8, **_V3_SHARE)),
    ("1-token-int4", EvenMoeFfn(tokens=1, precision=INT4, **_V3_SHARE)),
    ("64-rows-int8", EvenMoeFfn(tokens=256, precision=INT8, **_V3_SHARE)),
    *((f"{t}x{n}", PostProjection(tokens=t, heads=n, **_POST)) for t, n in ((4, 32), (32, 128))),
    *((f"{n}-heads", MlaAttention(heads=n, lengths=(4096,) * 48)) for n in (128, 16)),
    ("4096x256", Route(tokens=4096, **_V3_ROUTER)),
)


def _tenfold(case: Case, name: str, **change: Any) -> tuple[str, tuple[Case, Case]]:
    """The case, and the same with ten times the field `name`, or else with `change`."""
    change = change or {name: 10 * getattr(case, name)}
    return f"{case.op}/{name}", (case, dataclasses.replace(case, **change))


_FEW: dict[str, Any] = {"hidden": 2048, "width": 1408, "experts": 8, "precision": INT8}
_PREFILL, _DECODE = EvenMoeFfn(tokens=160, top_k=2, **_FEW), EvenMoeFfn(tokens=1, top_k=8, **_FEW)
_PERMUTATIONS = Dispatch(tokens=256, precision=INT8, **_LITE), Combine(tokens=256, **_LITE)
_FOUR = (4096,) * 4
MLA_DECODE = MlaAttention(heads=16, lengths=_FOUR)

SCALING = dict(
    [
        *(
            _tenfold(case, field)
            for case in (BENCH["route/4096x256"], *_PERMUTATIONS)
            for field in ("tokens", "experts")
        ),
        _tenfold(_PREFILL, "tokens"),
        _tenfold(_PREFILL, "experts-all-used", experts=80),
        _tenfold(_DECODE, "experts-held-not-used", experts=80),
        *(
            _tenfold(case, name, lengths=lengths)
            for case in (MLA_DECODE, PagedAttention(lengths=_FOUR, **_GRANITE))
            for name, lengths in (("tokens", _FOUR * 10), ("context", (40960,) * 4))
        ),
    ]
)

_LITE_CONFIG, _GRANITE_CONFIG = "deepseek-v2-lite", "granite-3.1-1b-a400m"
MODELS = {
    "model/lite-int8-decode-1": ModelStep(_LITE_CONFIG, "int8", "decode", 1, 1024),
    "model/lite-int8-decode-32": ModelStep(_LITE_CONFIG, "int8", "decode", 32, 1024),
    "model/lite-int8-prefill": ModelStep(_LITE_CONFIG, "int8", "prefill", 1, 2048),
    "model/lite-int4-decode-1": ModelStep(_LITE_CONFIG, "int4", "decode", 1, 1024),
    "model/granite-int8-decode-1": ModelStep(_GRANITE_CONFIG, "int8", "decode", 1, 1024),
    "model/granite-bf16-prefill": ModelStep(_GRANITE_CONFIG, None, "prefill", 1, 2048),
    "model/granite-bf16-train": ModelStep(_GRANITE_CONFIG, None, "train", 4, 1024),
}


def trials(
    platform: str, patterns: Sequence[str], *, tune: bool, **form: Any
) -> dict[str, Callable[[], OpTrial]]:
    """For `runner.run`. Nothing is tuned that has not met the awkward sizes."""
    chosen = select(platform, patterns)
    return {
        name: functools.partial(OpTrial, name, in_another_form(case, **form), tune=tune)
        for name, case in (with_edges(platform, chosen) if tune else chosen).items()
    }


def select(platform: str, patterns: Sequence[str]) -> dict[str, Case]:
    return matching(CPU if platform == "cpu" else ACCELERATOR, patterns)


def with_edges(platform: str, chosen: Mapping[str, Case]) -> dict[str, Case]:
    """The edge workloads of the chosen ops, then the chosen workloads."""
    ops = {case.op for case in chosen.values()}
    edges = {n: case for n, case in select(platform, ()).items() if case.edge and case.op in ops}
    return edges | dict(chosen)


def in_another_form(
    case: Case, *, dtype: str | None, page_size: int | None, group_size: int | None
) -> Case:
    """Each setting that is given replaces the case's bfloat16, pages or groups, if it has any."""
    changes: dict[str, Any] = {}
    if dtype and case.dtype == "bfloat16":
        changes["dtype"] = dtype
    if dtype and getattr(case, "rows_dtype", None) == "bfloat16":
        changes["rows_dtype"] = dtype
    if page_size and hasattr(case, "page_size"):
        changes["page_size"] = page_size
    if group_size and (old := case.precision).group_size:
        changes["precision"] = Precision(old.kind, group_size, old.activation_group and group_size)
    return dataclasses.replace(case, **changes)


def matching(available: Mapping[str, T], patterns: Sequence[str]) -> dict[str, T]:
    """The workloads whose names contain any of these globs; all, if there are none."""
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = fnmatch.filter(available, f"*{pattern}*")
        if not matches:
            raise ValueError(f"no workload matches {pattern!r}; there are {', '.join(available)}")
        chosen.update(matches)
    return {name: case for name, case in available.items() if name in chosen}
