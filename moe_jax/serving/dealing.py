"""Decides which lane each request runs in. Pure host-side logic, the same in every process."""

import collections
from collections.abc import Iterable, Sequence

from moe_jax.serving.request import Request
from moe_jax.serving.scheduler import Scheduler


class Dealer:
    """Requests wait in one queue until a lane has a place, since no one knows which will first."""

    def __init__(self, lanes: Sequence[Scheduler] = (), requests: Iterable[Request] = ()):
        self.lanes = lanes
        self.lane_of: dict[Request, Scheduler] = {}
        self._queue = collections.OrderedDict.fromkeys(requests)

    def add(self, request: Request) -> None:
        self._queue[request] = None

    def remove(self, request: Request) -> None:
        self._queue.pop(request, None)
        if (lane := self.lane_of.pop(request, None)) is not None:
            lane.remove(request)

    def deal(self) -> None:
        if len(self.lanes) > 1:
            self._move_blocked()
        while self._queue and (lanes := self._with_a_place()):
            request, _ = self._queue.popitem(last=False)
            if len(lanes) > 1:
                lanes.sort(key=lambda lane: lane.cost_of(request))
            self._assign(request, lanes[0])

    def _move_blocked(self) -> None:
        """The oldest request that waits for pages goes to a lane that has them, if one does."""
        blocked = [request for lane in self.lanes if (request := lane.blocked)]
        if blocked and (lanes := self._with_a_place()):
            request = min(blocked, key=lambda request: request.number)
            roomiest = max(lanes, key=Scheduler.spare_pages)
            if roomiest.spare_pages() >= roomiest.pages_to_start(request):
                self.remove(request)
                self._assign(request, roomiest)

    def _with_a_place(self) -> list[Scheduler]:
        return [lane for lane in self.lanes if len(lane) < lane.max_batch]

    def _assign(self, request: Request, lane: Scheduler) -> None:
        self.lane_of[request] = lane
        lane.add(request)
