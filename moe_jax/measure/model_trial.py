"""A step of a whole model with random weights, timed with XLA and with the kernels."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.measure import timing
from moe_jax.measure.results import Result
from moe_jax.measure.trial import compiled, kernels_of, row_errors
from moe_jax.measure.values import RandomValues
from moe_jax.ops.core.target import Target
from moe_jax.ops.core.tuning import Entry
from moe_jax.quant import QArray

_PAGE_SIZE = 64
_DEVIATION = 0.02
_LEARNING_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class ModelStep:
    """`length` is each sequence's after the step. A decode step adds only its last token."""

    config: str
    quantize: str | None
    phase: Literal["decode", "prefill", "train"]
    sequences: int
    length: int

    @property
    def queries(self) -> int:
        return 1 if self.phase == "decode" else self.length

    @property
    def tokens(self) -> int:
        return self.sequences * self.queries

    @property
    def pages_each(self) -> int:
        return -(-self.length // _PAGE_SIZE)

    def state(self) -> tuple[Any, Any]:
        """Shapes of what a step only reads, and of what it replaces."""
        model = abstract_model(self.config, quantize=self.quantize)
        if self.phase == "train":
            return None, model
        pages = self.sequences * self.pages_each
        return model, jax.eval_shape(lambda: model.init_cache(pages, _PAGE_SIZE))

    def __call__(self, read: Any, replaced: Any, tokens: Array) -> tuple[Array, Any]:
        if self.phase == "train":
            return _train(replaced, tokens.reshape(self.sequences, -1))
        table = jnp.arange(self.sequences * self.pages_each).reshape(self.sequences, -1)
        lens = jnp.full(self.sequences, self.length)
        # An engine's lengths are data, so the compiler must not see these.
        table, lens = map(jax.lax.optimization_barrier, (table, lens))
        q_lens = None if self.phase == "decode" else lens
        return read.step(tokens, replaced, table, lens, q_lens=q_lens, max_q_len=self.queries)


def _train(model: Any, tokens: Array) -> tuple[Array, Any]:
    """Each token's loss, and the model after a step of gradient descent."""
    graph, parameters, *rest = nnx.split(model, nnx.Param, ...)

    def loss(parameters: Any) -> tuple[Array, Array]:
        logits = jax.nn.log_softmax(nnx.merge(graph, parameters, *rest)(tokens))
        losses = -jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]
        return losses.mean(), losses

    gradients, losses = jax.grad(loss, has_aux=True)(parameters)
    parameters = jax.tree.map(lambda p, g: p - _LEARNING_RATE * g, parameters, gradients)
    return losses, nnx.merge(graph, parameters, *rest)


class ModelTrial:
    """Every kernel runs, but for what `entries` say. Each variant has the weights packed for it.

    The error is the distance from XLA's result. It is reported and not judged, since a last bit
    can send a token to another expert. Only NaN and Inf fail.
    """

    def __init__(self, workload: str, step: ModelStep, entries: Sequence[Entry]) -> None:
        self._step, self._entries = step, entries
        self._programs: dict[str, Any] = {}
        self._shapes: dict[str, Any] = {}
        self._makers: dict[Any, Any] = {}
        self.planned = [
            Result(workload=workload, op="model", implementation=name)
            for name in ("xla", kernels_of(Target.expected_for(())))
        ]

    def prepare(self) -> None:
        timing.prepare()

    def compile(self, variant: Result) -> None:
        name = variant.implementation
        tokens = jax.ShapeDtypeStruct((self._step.tokens,), jnp.int32)
        with self._table(name):
            shapes = self._shapes[name] = self._step.state()
            step = jax.jit(lambda *arguments: self._step(*arguments), donate_argnums=1)
            self._programs[name] = step.lower(*shapes, tokens).compile()
            for spec in jax.tree.leaves(shapes, is_leaf=_is_quantized):
                if _describe(spec) not in self._makers:
                    make = functools.partial(_random, spec)
                    self._makers[_describe(spec)] = compiled(
                        make, jax.ShapeDtypeStruct((), "int32")
                    )

    def start(self) -> None:
        self._tokens = jnp.arange(self._step.tokens) * 7 % 251
        self._trusted: Array | None = None

    def run(self, variant: Result) -> Result:
        specs, tree = jax.tree.flatten(self._shapes[variant.implementation], is_leaf=_is_quantized)
        arrays = (self._makers[_describe(s)](jnp.int32(seed)) for seed, s in enumerate(specs))
        read, replaced = jax.tree.unflatten(tree, arrays)

        def step() -> Array:
            nonlocal replaced
            out, replaced = self._programs[variant.implementation](read, replaced, self._tokens)
            return out

        out = step()
        error = float(jnp.max(row_errors(out, out if self._trusted is None else self._trusted)))
        if not math.isfinite(error):
            return variant.failed("the result is not finite")
        self._trusted = out
        return dataclasses.replace(variant, status="ok", error=error, seconds=timing.Timer()(step))

    def _table(self, implementation: str) -> contextlib.AbstractContextManager[None]:
        exceptions = () if implementation == "xla" else self._entries
        return mj.tuning.override(Entry("*", "*", "*", implementation), *exceptions)


def _is_quantized(node: Any) -> bool:
    return isinstance(node, QArray)


def _describe(spec: Any) -> tuple[Any, ...]:
    return (
        (spec.shape, spec.format, spec.layout) if _is_quantized(spec) else (spec.shape, spec.dtype)
    )


def _random(spec: Any, seed: Array) -> Any:
    key, values = jax.random.key(seed), RandomValues()
    if _is_quantized(spec):
        return values.quantized(key, spec.shape, spec.kind, spec.group_size, None)
    is_scale = len(spec.shape) == 1  # of a norm
    return is_scale + values.normal(key, spec.shape, spec.dtype, _DEVIATION)
