"""The engine with attention on one set of devices and the routed experts on another."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from moe_jax.checkpoints.disaggregated_loading import load_disaggregated
from moe_jax.models import memory
from moe_jax.models.distributed.disaggregated import DisaggregatedDecoder
from moe_jax.nn.basic import check_sizes
from moe_jax.parallel import Placement
from moe_jax.parallel.sides import SPLIT, Device, Sides
from moe_jax.serving.engine import DEFAULT_PAGE_SIZE, Engine, check_settings
from moe_jax.serving.inputs import Shape, StepInputs, draw_tokens
from moe_jax.serving.runner import Runner
from moe_jax.serving.scheduler import Chunk
from moe_jax.serving.second_pass import Edits, result_width, second_pass_program


class DisaggregatedEngine(Engine):
    """An `Engine` whose routed experts run on other devices than attention and the cache.

    Requests are dealt to the attention devices, and there to micro-batches. While one micro-batch's
    tokens go to their experts and back, the attention devices work on the next. With several
    processes, each makes the same calls with the same arguments, and gets the same completions.

    Args:
        hub_id_or_folder: as in `load`. A process reads only what its own devices hold.
        attention_devices: each gets a copy of all but the routed experts, and its own cache.
        ffn_devices: they share the routed experts, and hold no other weights.
        placements: for each layer with experts, which FFN device holds which; by default, in order.
        micro_batches: how many take turns; at least 2.
        max_batch: the most sequences in one micro-batch of one attention device.
        page_size: as in `Engine`.
        num_pages: as in `Engine`, for each micro-batch of each attention device.
        quantize_cache: as in `Engine`.
        speculate: as in `Engine`, but only "ngram".
        **load_options: those of `load`, except `mesh`.
    """

    def __init__(
        self,
        hub_id_or_folder: str | os.PathLike[str],
        attention_devices: Sequence[Device],
        ffn_devices: Sequence[Device],
        *,
        placements: Sequence[Placement] | None = None,
        micro_batches: int = 2,
        max_batch: int = 8,
        page_size: int = DEFAULT_PAGE_SIZE,
        num_pages: int | None = None,
        quantize_cache: Literal["int8"] | None = None,
        speculate: Literal["ngram"] | None = None,
        **load_options: Any,
    ):
        check_sizes(micro_batches=micro_batches)
        check_settings(max_batch, page_size, num_pages, quantize_cache, speculate)
        if speculate not in (None, "ngram"):
            raise ValueError(f'DisaggregatedEngine speculates only with "ngram", got {speculate!r}')
        if micro_batches < 2:
            raise ValueError("micro_batches must be at least 2, so that each side has one, got 1")
        self._sides = Sides(attention_devices, ffn_devices)
        self._decoder = load_disaggregated(
            hub_id_or_folder, self._sides, placements, **load_options
        )
        runner = _TwoSidedRunner(self._decoder, int(micro_batches), int(page_size), quantize_cache)
        self._start(runner, max_batch, num_pages, speculate)


class _TwoSidedRunner(Runner):
    """A lane is one micro-batch of one attention device. Every process schedules all lanes."""

    step_tokens = 256  # An FFN device may get that from each attention device.

    def __init__(
        self,
        decoder: DisaggregatedDecoder,
        micro_batches: int,
        page_size: int,
        quantize_cache: Literal["int8"] | None,
    ):
        super().__init__(decoder.model, page_size, quantize_cache)
        self._decoder = decoder
        self.lanes_on_a_device = micro_batches
        self.lanes = micro_batches * len(decoder.sides.attention)

    def launch(self, shape: Shape, lanes: Sequence[Sequence[Chunk]]) -> np.ndarray:
        sides, each = self._decoder.sides, [shape.unpack(shape.pack(chunks)) for chunks in lanes]
        width = len(sides.attention)
        inputs = [each[start : start + width] for start in range(0, len(lanes), width)]
        block = jax.ShapeDtypeStruct((shape.outputs,), np.int32)
        self._drawn = self._decoder.step(inputs, self.cache, _logits_and_tokens)
        return np.concatenate([sides.gather(own and own[1], block) for own in self._drawn])

    def _put(self, parts: Sequence[np.ndarray]) -> list[Any]:
        """An array of the attention side for each micro-batch."""
        side = self._decoder.sides.attention
        starts = range(0, len(parts), len(side))
        return [side.put(parts[start + rank] for rank in side.ranks) for start in starts]

    def _second_pass(self, shape: Shape, edits: Edits, counts: Any, scored: Any) -> np.ndarray:
        sides, width = self._decoder.sides, result_width(self.model.config.vocab_size)
        is_cpu = sides.attention.devices[0].platform == "cpu"
        run = second_pass_program(sides.attention.mesh, SPLIT, is_cpu=is_cpu)
        each = zip(self._drawn, map(Edits, *edits), counts, scored, strict=True)
        results = [drawn and run(*drawn, *inputs) for drawn, *inputs in each]
        block = jax.ShapeDtypeStruct((shape.outputs, width), np.int32)
        return np.concatenate([sides.gather(result, block) for result in results])

    def free_bytes(self) -> int | None:
        sides = self._decoder.sides

        def least(own: np.ndarray) -> Any:
            values = sides.attention.put(own[None] for _ in sides.attention.ranks)
            return sides.gather(values, jax.ShapeDtypeStruct((1,), own.dtype)).min()

        return memory.agreed_free_bytes(sides.attention.local_devices, least)

    def _new_cache(self) -> list[Any]:
        return [
            self._decoder.init_cache(self.num_pages, self.page_size, quantize=self.quantize_cache)
            for _ in range(self.lanes_on_a_device)
        ]

    def _compile(self, shape: Shape) -> None:
        # A step is many programs, which one step of nothing but padding compiles.
        self.launch(shape, [[]] * self.lanes)


def _logits_and_tokens(logits: jax.Array, inputs: StepInputs) -> Any:
    return logits, draw_tokens(logits, inputs)
