"""The sandbox's cgroups, which are also the record of its processes.

Nothing leaves a cgroup by forking, and a reused process id is never in one. So killing by cgroup ends
all that the sandbox started and nothing else, even when its files are gone.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

from e2e.cluster.shell import wait_for

ROOT = Path("/sys/fs/cgroup")
NAME = "drawbar-sandbox"
CONTROLLERS = ("cpu", "cpuset", "io", "memory", "pids")
# A cgroup competes for the CPU as one process would, but this one holds eight machines.
WEIGHT = 8


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def mounts() -> list[Path]:
    return [ROOT] if is_v2() else sorted(path for path in ROOT.iterdir() if os.path.ismount(path))


def create(group: str) -> list[Path]:
    """The group's folder in each hierarchy, in the order of `mounts`."""
    folders = []
    for mount in mounts():
        top = _find(mount, NAME) or _create_top(mount)
        folders.append(_make(top / group))
    return folders


def is_populated(group: str) -> bool:
    return any(_members(folder) for folder in _subtree(group))


def kill(group: str = "") -> None:
    """Ends the group's processes and removes it. With no name, the whole sandbox."""

    def removed() -> bool:
        folders = _subtree(group)
        for folder in folders:
            # Folders vanish and refuse removal while their processes die; the next round sees to them.
            with suppress(OSError):
                for pid in _members(folder):
                    os.kill(pid, signal.SIGKILL)
                if (folder / "freezer.state").exists():
                    (folder / "freezer.state").write_text("THAWED")
                folder.rmdir()
        return not folders

    wait_for(f"the processes of cgroup {NAME}/{group} to end", removed)


def _create_top(mount: Path) -> Path:
    parent = next(folder for folder in _walk(mount) if os.getpid() in _members(folder))
    if is_v2() and parent != ROOT:
        # Version 2 gives no controllers to the children of a group that has processes, as ours has.
        parent = parent.parent
    top = _make(parent / NAME)
    for setting, default in (("cpu.shares", 1024), ("cpu.weight", 100)):
        if (top / setting).exists():
            (top / setting).write_text(str(WEIGHT * default))
    if is_v2():
        offered = (top / "cgroup.controllers").read_text().split()
        (top / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in CONTROLLERS if c in offered))
    return top


def _make(folder: Path) -> Path:
    if not folder.exists():
        folder.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if not is_v2() and (folder / setting).exists():
                (folder / setting).write_text((folder.parent / setting).read_text())
    return folder


def _walk(top: Path) -> list[Path]:
    return [Path(folder) for folder, _, _ in os.walk(top)]


def _find(mount: Path, name: str) -> Path | None:
    return next((Path(folder) / name for folder, children, _ in os.walk(mount) if name in children), None)


def _subtree(group: str) -> list[Path]:
    """The group and all below it, in every hierarchy, children first."""
    tops = [top for mount in mounts() if (top := _find(mount, NAME))]
    return [folder for top in tops for folder in reversed(_walk(top / group))]


def _members(folder: Path) -> list[int]:
    try:
        pids = [int(pid) for pid in (folder / "cgroup.procs").read_text().split()]
    except OSError:
        return []
    # A process outside our PID namespace is listed as 0, which to `kill` means our own process group.
    return [pid for pid in pids if pid]
