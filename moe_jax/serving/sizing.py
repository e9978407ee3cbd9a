"""How many pages the cache should have."""

from collections.abc import Sequence

from moe_jax.models.memory import SMALLEST_CACHE_TOKENS, require_room_for_cache
from moe_jax.serving.inputs import next_power_of_two
from moe_jax.serving.runner import Runner

_WARM_TOKENS_PER_ROW = 1024


class CacheSize:
    """The size that the user gave, or else a power of two that follows the requests.

    Every size has programs of its own, so after a warm-up it grows only when it has to.
    """

    def __init__(self, runner: Runner, max_batch: int, fixed: int | None):
        self.num_pages = 0
        self.fixed = fixed
        self._runner = runner
        self._max_batch = max_batch
        self._is_warm = False
        self._largest: list[int] = []  # The pages of the requests since the engine was last idle.

    def make_room(self, needs: Sequence[int], is_idle: bool) -> None:
        """For new requests of so many pages. Raises a ValueError if one cannot fit in memory."""
        lanes, earlier = self._runner.lanes, [] if is_idle else self._largest
        largest = sorted([*earlier, *needs], reverse=True)[: lanes * self._max_batch]
        self._grow(max(needs), 0 if self._is_warm else sum(largest[::lanes]))
        self._largest = largest

    def settle(self) -> None:
        row = min(
            self._runner.model.config.max_length or _WARM_TOKENS_PER_ROW, _WARM_TOKENS_PER_ROW
        )
        self._grow(1, self._max_batch * self._pages(row))
        self._is_warm = True

    def _grow(self, needed: int, wanted: int) -> None:
        """To the wanted size, or to as much of it as memory allows, but at least to the needed."""
        runner = self._runner
        needed = self.fixed or needed
        size = self.fixed or next_power_of_two(
            max(needed, wanted, 0 if self.num_pages else self._pages(SMALLEST_CACHE_TOKENS))
        )
        while size > max(self.num_pages, needed - 1):
            more = (size - runner.num_pages) * runner.lanes_on_a_device  # The old cache is freed.
            try:
                require_room_for_cache(runner.model, more, runner.page_size, runner.quantize_cache)
                self.num_pages = size
            except ValueError:
                if size == needed:
                    raise
                size = max(size // 2, needed)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._runner.page_size)
