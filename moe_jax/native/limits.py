"""The processors and memory that this process may use, in a container or a job as on a desktop."""

import functools
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the hierarchy's folder, the limit's file, and the figures in memory.stat
# that count against it. File pages are left out, since the kernel gives them back.
_MEMORY_CONTROLLERS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@functools.cache
def cpu_count() -> int:
    """Within the process's affinity and its container's quota."""
    import loky  # It brings multiprocessing with it.

    return loky.cpu_count()


def free_bytes() -> int:
    """What can still be allocated before the system, a control group or `ulimit` objects."""
    system = psutil.virtual_memory().available + psutil.swap_memory().free
    return max(min([system, *_room_in_groups(), *_room_under_ulimits()]), 0)


def _room_in_groups() -> Iterator[int]:
    """A group's limit also holds for the groups inside it, so each ancestor has a say."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _MEMORY_CONTROLLERS:
            continue
        hierarchy, limit_name, figures = _MEMORY_CONTROLLERS[controller]
        own = Path(group.lstrip("/"))
        # A container may have its own group mounted as the root, so not every folder exists.
        for folder in (_GROUPS / hierarchy / path for path in (own, *own.parents)):
            try:
                limit, stat = ((folder / name).read_text() for name in (limit_name, "memory.stat"))
            except OSError:
                continue
            if limit.strip() != "max":
                used = dict(row.split() for row in stat.splitlines())
                yield int(limit) - sum(int(used.get(figure, 0)) for figure in figures)


def _room_under_ulimits() -> Iterator[int]:
    if not psutil.LINUX:
        return
    process = psutil.Process()
    used = process.memory_info()
    for resource, size in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - size
