"""A turn of `DisaggregatedEngine`, compiled for H100s with no GPU."""

import re

import jax
import pytest

from tests.gpu.cards import H100
from tests.gpu.programs import temporary_bytes
from tests.parallel.turns import compile_turn, schedule

pytestmark = pytest.mark.compile_gpu


@pytest.mark.parametrize(
    ("hosts", "collective", "name", "options"),
    [
        (1, "ragged-all-to-all", "deepseek-v3", {"quantize": "int8", "num_layers": 4}),
        (2, "all-to-all", "tiny", {}),
    ],
)
@pytest.mark.lengthy
def test_tokens_travel_while_the_other_micro_batch_is_multiplied(hosts, collective, name, options):
    devices = list(H100.mesh(hosts, 8).devices)
    compiled, cache = compile_turn(devices, len(devices) // 2, 32, name, **options)
    assert temporary_bytes(compiled) < 1e9  # One stack of 64 experts, dequantized, is 1.9e9.
    text, launches = compiled.as_text(), schedule(compiled)

    gathers = [line for kind, line in launches if kind.startswith("all-gather")]
    assert all(re.search(r'op_name="[^"]*/plan/', line) for line in gathers)  # Only the routing.
    launches = [(kind, line) for kind, line in launches if line not in gathers]
    beside = [f"{collective}-start", "conditional", f"{collective}-done"]
    assert [kind for kind, _ in launches] == [*beside, "conditional", *beside]

    conditionals = [line for kind, line in launches if kind == "conditional"]
    for line, work in zip(conditionals, ("/attention/", "moe_ffn", "matmul"), strict=True):
        branches = re.findall(r"%[\w.-]+", line.partition("_computation")[2])
        bodies = (text.partition(f"\n{name} (")[2].partition("\n}")[0] for name in branches)
        assert re.search(rf'op_name="[^"]*{work}', "".join(bodies))

    for leaf in jax.tree.leaves(cache):  # No branch copies it.
        assert not re.search(rf"\[{','.join(map(str, leaf.shape))}\]\S* copy\(", text)
