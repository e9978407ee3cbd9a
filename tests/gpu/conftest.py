import re

import pytest

from tests.gpu.programs import loops


@pytest.fixture
def as_one_graph(tmp_path):
    """Compiles a function, and asserts that the host launches one CUDA graph and nothing else."""

    def build(card, function, *args, **options):
        dump = {"xla_dump_to": str(tmp_path)}
        program = card.compile(function, *args, compiler_options=dump, **options)
        [launches] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
        assert re.findall(r"^\d+: (\w+)", launches.read_text(), re.M) == ["kCommandBuffer"]
        assert not loops(program)
        return program

    return build
