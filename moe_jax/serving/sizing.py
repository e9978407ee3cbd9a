"""How many pages the cache of each lane should have."""

from moe_jax.models import memory
from moe_jax.models.memory import SMALLEST_CACHE_TOKENS
from moe_jax.serving.inputs import next_power_of_two
from moe_jax.serving.runner import Runner

_WARM_TOKENS_PER_ROW = 1024
_STEP_BYTES = 2**31  # Left for the temporaries of a step on an accelerator.


class CacheSize:
    """The size that the user gave, or else a power of two that follows the tokens in use.

    Every size has programs of its own, so after a warm-up it grows only when it has to.
    """

    def __init__(self, runner: Runner, max_batch: int, fixed: int | None):
        self.num_pages = 0
        self.fixed = fixed
        self._runner = runner
        self._max_batch = max_batch
        self.is_warm = False

    @property
    def follows_load(self) -> bool:
        """Whether it grows so that requests can run together, and not only so that each fits."""
        return not (self.fixed or self.is_warm)

    def require(self, tokens: int) -> None:
        """Makes room for a sequence this long. Raises a ValueError if memory has none."""
        runner, needed = self._runner, self.fixed or self._pages(tokens)
        if needed <= self.num_pages:
            return
        if not self.fixed:
            self.want(max(needed, 0 if self.num_pages else self._pages(SMALLEST_CACHE_TOKENS)))
        if needed > self.num_pages:
            more = (needed - runner.num_pages) * runner.lanes_on_a_device
            memory.require_room_for_cache(
                runner.model, more, runner.page_size, runner.page_bytes, runner.free_bytes()
            )
            # Half of what memory has left, or it would grow and compile for every page.
            self.num_pages = self.fixed or max((needed + self._most(2 * needed)) // 2, needed)

    def want(self, num_pages: int) -> None:
        """Grows to hold this many, or to the largest power of two that memory allows."""
        if num_pages > self.num_pages:
            most = self._most(next_power_of_two(num_pages))
            self.num_pages = max(self.num_pages, 1 << most.bit_length() >> 1)

    def settle(self) -> None:
        self.require(1)
        if not self.fixed:
            context = self._runner.model.config.max_length or _WARM_TOKENS_PER_ROW
            self.want(self._max_batch * self._pages(min(context, _WARM_TOKENS_PER_ROW)))
        self.is_warm = True

    def _most(self, num_pages: int) -> int:
        """As many of these pages as memory allows."""
        if (free := self._runner.free_bytes()) is None:
            return num_pages
        if memory.devices_of(self._runner.model)[0].platform != "cpu":
            free -= min(_STEP_BYTES, free // 2)
        page_bytes = self._runner.page_bytes * self._runner.lanes_on_a_device
        return min(num_pages, self._runner.num_pages + free // page_bytes)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._runner.page_size)
