"""How much host memory this process may use, by the machine and by its cgroups. Standard library only."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


class _Account(NamedTuple):
    """A cgroup's files, and the counters in its memory.stat of what the kernel can take back."""

    limit: str
    usage: str
    reclaimable: tuple[str, ...]


# Of cgroups v2 and v1.
_ACCOUNTS = (
    _Account("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    _Account("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def limit() -> int:
    """The machine's memory, or a cgroup's lower limit."""
    return min([physical(), *(most for *_, most in _limited_cgroups())])


def free_by_pool() -> dict[str, int]:
    """The bytes left in the machine, and in each cgroup with a limit. Empty if the system does not say.

    Processes that draw on one pool give it one name, in whatever containers they are. Swap is not counted.
    """
    try:
        machine = (PROC / "sys/kernel/random/boot_id").read_text().strip()
        pools = {machine: counters(PROC / "meminfo")["MemAvailable"] << 10}
    except (OSError, KeyError):
        return {}
    for folder, account, most in _limited_cgroups():
        with contextlib.suppress(OSError, ValueError):
            used, stat = int((folder / account.usage).read_text()), counters(folder / "memory.stat")
            cached = sum(stat.get(name, 0) for name in account.reclaimable)
            pools[f"{machine}/{folder.stat().st_ino}"] = max(0, most - used + cached)
    return pools


def memory_cgroups(cgroups: Path, membership: Path) -> Iterator[Path]:
    """Where our cgroup may be, and then those above it. A container may have its own mounted as the root."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount, own = cgroups / "memory" if controllers else cgroups, PurePosixPath(path.lstrip("/"))
                yield from (mount / folder for folder in (own, *own.parents))


def counters(path: Path) -> dict[str, int]:
    """From a file of the kernel's. A long number leaves no space after meminfo's colon."""
    return {name: int(value) for name, value in re.findall(r"^(\w+)[: \t]+(\d+)", path.read_text(), re.M)}


def physical() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limited_cgroups() -> Iterator[tuple[Path, _Account, int]]:
    for folder in memory_cgroups(CGROUPS, PROC / "self/cgroup"):
        for account in _ACCOUNTS:
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                if (most := int((folder / account.limit).read_text())) < physical():
                    yield folder, account, most
