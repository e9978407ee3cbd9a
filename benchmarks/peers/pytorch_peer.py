"""The workloads of `moe-jax bench` against PyTorch on the CPU. Needs the `parity` extra.

Prints JSON, and a table on standard error. PyTorch gets several forms of each op. Every form is
checked against moe-jax, which is checked against the reference; then all take turns with the caches
flushed, and the ratio is to the fastest form. The exit status is 1 if moe-jax or every form is
wrong.
"""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_jax.cli.bench import run_script
from moe_jax.measure.bench.contest import Contest
from moe_jax.measure.bench.results import OURS, describe_machine
from moe_jax.measure.cases import Case
from moe_jax.measure.timing import Timer, seconds_of
from moe_jax.measure.workloads import BENCH
from moe_jax.quant import QArray

Linear = Callable[[Tensor], Tensor]

# Coarser activations cost about 2% in each product; a wrong computation is out by about 100%.
REQUANTIZED_TOLERANCE = 0.25
SLOWER_THAN_WORTH_TIMING = 3  # times the fastest form, in a first round


@dataclasses.dataclass(frozen=True)
class Form:
    run: Callable[[], Any]
    differs: str | None = None  # how its arithmetic departs from moe-jax's


def tensor(x: jax.Array) -> Tensor:
    return torch.from_dlpack(x)


def per_column(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes `[in, out]` with grouped scales, as int8 `[out, in]` with one scale for each output."""
    if len(scales) == 1:
        return codes.T.contiguous(), scales[0]
    values = codes.view(len(scales), -1, codes.shape[1]).float().mul_(scales[:, None]).flatten(0, 1)
    scales = torch.maximum(values.amax(0), -values.amin(0)) / 127
    return values.div_(scales).round_().to(torch.int8).T.contiguous(), scales


def dynamic_linear(codes: Tensor, scales: Tensor) -> Linear:
    """What `torch.ao.quantization.quantize_dynamic` makes of a linear layer."""
    sizes, zeros = scales.abs().double(), torch.zeros(len(scales), dtype=torch.long)
    weight = torch._make_per_channel_quantized_tensor(codes, sizes, zeros, 0)
    packed, signs = torch.ops.quantized.linear_prepack(weight, None), scales.sign()
    linear = functools.partial(torch.ops.quantized.linear_dynamic, reduce_range=True)
    if (signs > 0).all():
        return lambda x: linear(x, packed)
    return lambda x: linear(x, packed).mul_(signs)


def int_mm_linear(codes: Tensor, scales: Tensor) -> Linear:
    def linear(x: Tensor) -> Tensor:
        x_scales = x.abs().amax(-1, keepdim=True) / 127
        return torch._int_mm((x / x_scales).round_().to(torch.int8), codes.T) * x_scales * scales

    return linear


def weight_only_linear(codes: Tensor, scales: Tensor) -> Linear:
    scales = scales.bfloat16()
    return lambda x: torch._weight_int8pack_mm(x.bfloat16(), codes, scales).float()


def int4_linear(codes: Tensor, scales: Tensor) -> Linear:
    packed = torch._convert_weight_to_int4pack_for_cpu((codes + 8).T.contiguous().int(), 1)
    affine = torch.stack([scales, torch.zeros_like(scales)], -1).bfloat16()
    group = len(codes) // len(scales)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x.bfloat16(), packed, group, affine).float()


@functools.cache
def int8_linears() -> dict[str, tuple[Callable[..., Linear], str]]:
    """Each with how it differs. On some processors `_int_mm` is a plain loop, and takes minutes."""
    linears = {
        "dynamic int8": (dynamic_linear, "7-bit activations with one scale for the whole batch"),
        "weight-only int8": (weight_only_linear, "bfloat16 activations and scales"),
    }

    def seconds(make: Callable[..., Linear]) -> float:
        linear = make(torch.ones(1024, 1024, dtype=torch.int8), torch.ones(1024))
        return min(seconds_of(functools.partial(linear, torch.ones(64, 1024))) for _ in range(5))

    if seconds(int_mm_linear) < 2 * SLOWER_THAN_WORTH_TIMING * seconds(dynamic_linear):
        linears["_int_mm"] = int_mm_linear, "activations with a scale per row"
    return linears


def moe_ffn(case: Any, x: jax.Array, routing: Any, *weights: QArray) -> dict[str, Form]:
    tokens, experts, shares = tensor(x), tensor(routing.experts), tensor(routing.weights)
    stacks = jax.tree.map(tensor, [jax.jit(lambda w: (w.codes, w.scales))(w) for w in weights])
    used = experts.unique().tolist()
    grouped = {e: [(codes[e], scales[e]) for codes, scales in stacks] for e in used}

    def run(layers: dict[int, list[Linear]]) -> Tensor:
        rows, total = tokens.float(), torch.zeros(tokens.shape)
        order = experts.flatten().argsort()
        ids, counts = experts.flatten()[order].unique_consecutive(return_counts=True)
        for expert, slots in zip(ids.tolist(), order.split(counts.tolist()), strict=True):
            (gate, up, down), owners = layers[expert], slots // case.top_k
            own = rows[owners]
            y = down(F.silu(gate(own)) * up(own))
            total.index_add_(0, owners, y * shares.flatten()[slots, None])
        return total.to(tokens.dtype)

    def form(make: Callable[..., Linear], matrices: dict[int, Any], differs: str) -> Form:
        layers = {e: [make(*matrix) for matrix in three] for e, three in matrices.items()}
        return Form(functools.partial(run, layers), differs)

    columns = {e: [per_column(*matrix) for matrix in three] for e, three in grouped.items()}
    forms = {
        name: form(make, columns, f"int8 weights with a scale per column; {differs}")
        for name, (make, differs) in int8_linears().items()
        if case.tokens == 1 or make is not weight_only_linear  # which is made for decoding
    }
    if case.precision.kind == "int4":
        forms["weight-only int4"] = form(int4_linear, grouped, "bfloat16 activations and scales")
    return forms


def post_projection(case: Any, attention: Any, w_uv: Any, w_o: QArray) -> dict[str, Form]:
    x, wide = tensor(attention), tensor(w_uv).float()
    columns = per_column(tensor(w_o.codes), tensor(w_o.scales))

    def run(w: Tensor, linear: Linear) -> Tensor:
        values = torch.bmm(x.to(w.dtype).transpose(0, 1), w).to(x.dtype)
        return linear(values.transpose(0, 1).flatten(1).float()).to(x.dtype)

    forms = {}
    for name, (make, differs) in int8_linears().items():
        linear = make(*columns)
        for dtype, w in {"float32": wide, "bfloat16": tensor(w_uv)}.items():
            run_form = functools.partial(run, w, linear)
            forms[f"{dtype} bmm, {name}"] = Form(run_form, None if name == "_int_mm" else differs)
    return forms


def mla_attention(case: Any, *operands: Any) -> dict[str, Form]:
    q_latent, q_rope, latents, ropes, table, lengths = map(tensor, operands[:-1])
    scale = (case.latent + case.rope) ** -0.5

    def by_products(q: Tensor, q_r: Tensor, latent: Tensor, rope: Tensor) -> Tensor:
        logits = torch.addmm(q_r @ rope.T, q, latent.T, beta=scale, alpha=scale)
        return logits.softmax(-1) @ latent

    def by_sdpa(q: Tensor, q_r: Tensor, latent: Tensor, rope: Tensor) -> Tensor:
        # The heads share their keys, so they pass as queries. Flash wants values as wide as keys.
        q, keys = torch.cat([q, q_r], -1)[None, None], torch.cat([latent, rope], -1)[None, None]
        return F.scaled_dot_product_attention(q, keys, keys, scale=scale)[0, 0, :, : case.latent]

    def form(attend: Callable[..., Tensor], dtype: torch.dtype) -> Form:
        # Reused, since fresh arrays of this size would fault in their pages for every sequence.
        gathered = [torch.empty(table.shape[1], *c.shape[1:], dtype=c.dtype) for c in caches]
        widened = [pages.to(dtype) for pages in gathered]

        def run() -> Tensor:
            out = torch.empty_like(q_latent)
            for b, length in enumerate(lengths.tolist()):
                for cache, pages, wide in zip(caches, gathered, widened, strict=True):
                    wide.copy_(torch.index_select(cache, 0, table[b].clamp(min=0), out=pages))
                keys = (wide.flatten(0, 1)[:length] for wide in widened)
                out[b] = attend(q_latent[b].to(dtype), q_rope[b].to(dtype), *keys)
            return out

        return Form(run, "bfloat16 probabilities" if dtype == torch.bfloat16 else None)

    caches = latents, ropes
    return {
        "float32 matmul": form(by_products, torch.float32),
        "float32 SDPA": form(by_sdpa, torch.float32),
        "bfloat16 SDPA": form(by_sdpa, torch.bfloat16),
    }


def route(case: Any, *operands: jax.Array) -> dict[str, Form]:
    logits, bias = map(tensor, operands)

    def by_maxima(groups: Tensor) -> Tensor:
        best, where = groups.max(-1, keepdim=True)
        return best[..., 0] + groups.scatter(-1, where, -torch.inf).amax(-1)

    def run(score_groups: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        groups = (scores + bias).unflatten(1, (case.num_groups, -1))
        kept = score_groups(groups).topk(case.top_groups, sorted=False).indices
        penalty = torch.full(groups.shape[:2], -torch.inf).scatter_(1, kept, 0)
        experts = groups.add_(penalty[..., None]).flatten(1).topk(case.top_k).indices
        weights = scores.gather(1, experts)
        return experts.int(), weights / weights.sum(-1, keepdim=True)

    return {
        "topk": Form(lambda: run(lambda groups: groups.topk(2).values.sum(-1))),
        "two maxima": Form(lambda: run(by_maxima)),
    }


FORMS: dict[str, Callable[..., dict[str, Form]]] = {
    make.__name__: make for make in (moe_ffn, post_projection, mla_attention, route)
}


def as_jax(x: Tensor) -> jax.Array:
    return jnp.asarray(np.asarray(x.float() if x.is_floating_point() else x))


def measure(case: Case, timer: Timer, rounds: int) -> dict[str, Any]:
    contest = Contest(case)
    if (error := contest.error()) > case.tolerance():
        return {"failure": f"{OURS} is {error:.1e} from the reference"}
    forms = FORMS[case.op](case, *contest.unpacked)
    errors = {k: contest.difference(jax.tree.map(as_jax, form.run())) for k, form in forms.items()}
    right = {
        key: form.run
        for key, form in forms.items()
        if errors[key] <= (REQUANTIZED_TOLERANCE if form.differs else case.tolerance())
    }
    if not right:
        return {"failure": f"no form agrees with {OURS}: {errors}"}
    first = {key: timer.once(run) for key, run in right.items()}
    cutoff = SLOWER_THAN_WORTH_TIMING * min(first.values())
    rivals = {key: run for key, run in right.items() if first[key] <= cutoff}
    seconds = timer.in_turns({OURS: contest.run, **rivals}, rounds)
    fastest = min(rivals, key=lambda key: seconds[key].median)
    return {
        "forms": {
            key: {
                "differs": form.differs,
                "error": errors[key] if np.isfinite(errors[key]) else None,
                "first_seconds": first.get(key),  # null if it was wrong
            }
            for key, form in forms.items()
        },
        "seconds": seconds,
        "fastest": fastest,
        "speedup": seconds[fastest].median / seconds[OURS].median,
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", message=".*deprecated")  # PyTorch's quantized tensors
    torch.set_grad_enabled(False)
    torch.set_num_threads(describe_machine().threads or torch.get_num_threads())
    outcome = "{speedup:.2f}x PyTorch's {fastest}"
    sys.exit(run_script(__doc__, BENCH, measure, outcome, 5, torch_version=torch.__version__))
