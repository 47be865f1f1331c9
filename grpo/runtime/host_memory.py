"""How much more of the host's memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups, by its controllers in /proc: the mount, the limit's file, and what cannot be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def available_host_bytes() -> int:
    """What the machine has available, or less in a container or a batch job whose limit is nearer."""
    return min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> list[int]:
    """The bytes left under each limit on this process's control group and those above it. `root` holds /proc, /sys."""
    membership = root / "proc/self/cgroup"
    rooms = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, own = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit_file, held = _CGROUPS[controllers]
        for group in (Path(own), *Path(own).parents):
            folder = root / mount / group.relative_to("/")
            with suppress(OSError, ValueError):  # a group that a container hides, or whose limit is "max"
                limit = int((folder / limit_file).read_text())
                used = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                rooms.append(limit - sum(int(used.get(kind, 0)) for kind in held))
    return rooms
