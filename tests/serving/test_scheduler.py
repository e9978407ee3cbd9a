"""The scheduler's bookkeeping, with no model behind it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax.serving.scheduler import Request, Scheduler


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 10)), min_size=1, max_size=8),
    page_size=st.integers(1, 9),
    spare_pages=st.integers(0, 12),
    max_batch=st.integers(1, 4),
    step_tokens=st.integers(4, 16),
)
def test_every_request_finishes_in_pages_of_its_own(
    sizes, page_size, spare_pages, max_batch, step_tokens
):
    requests = [Request([1] * n, n, new, 0.0, (0, 0), stop_tokens=(0,)) for n, new in sizes]
    num_pages = max(request.pages_needed(page_size) for request in requests) + spare_pages
    scheduler = Scheduler(num_pages, page_size, max_batch, step_tokens)
    scheduler.waiting.extend(requests)
    rng = np.random.default_rng(0)

    while batch := scheduler.next_batch():
        assert len(batch) <= max_batch
        assert sum(count for _, count in batch) <= step_tokens
        assert all(r.cached + count <= len(r.pages) * page_size for r, count in batch)
        held = [page for request in requests for page in request.pages]
        assert len(set(held)) == len(held) == num_pages - scheduler.pool.num_free
        scheduler.advance(batch, rng.integers(8, size=len(batch)))

    assert scheduler.pool.num_free == num_pages
    for request in requests:
        *earlier, last = request.generated
        assert 0 not in earlier
        assert request.finish_reason == ("stop" if last == 0 else "length")
        assert last == 0 or len(request.generated) == request.max_tokens
