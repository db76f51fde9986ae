"""Makes a folder of the cache from groups of files, so that a restart repeats at most one group."""

import errno
import functools
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from drawbar import FatalError, lookups
from drawbar.durable import FULL
from drawbar.train.cache import discard, is_made, kept_beside, made_once, name_for, size_of

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # elsewhere only rank 0 logs its progress, but any one rank may be the maker

_LEAST_BYTES = 256 << 20  # of a group's files; each group starts its processes anew
_MOST_GROUPS = 1000
_ROOM_PER_BYTE = 2.2  # the parts, their joined copy, and a margin for the estimate

Make = Callable[[Sequence[Path], Path], object]  # fills a folder from some files, or from some parts


@dataclass
class Group:
    files: list[Path] = field(default_factory=list)
    size: int = 0


def in_groups(files: Sequence[Path], sizes: Sequence[int]) -> list[Group]:
    """There are none if one would hold most of the data, as little could then be kept."""
    total = sum(sizes)
    enough = max(_LEAST_BYTES, total / _MOST_GROUPS)
    groups: list[Group] = []
    for path, size in zip(files, sizes, strict=True):
        if not groups or groups[-1].size >= enough:
            groups.append(Group())
        groups[-1].files.append(path)
        groups[-1].size += size
    return groups if all(group.size < 0.75 * total for group in groups) else []


def were_begun(draft: Path) -> bool:
    return is_made(kept_beside(draft))


def finished(draft: Path, groups: Sequence[Group], made_with: object = None) -> list[Path]:
    """Those `made_with` something else do not count. They stay, as another job may be about to join them."""
    names = {name_for("part", _key(group, made_with)) for group in groups}
    found = kept_beside(draft).glob("part-*") if were_begun(draft) else ()
    return [path for path in found if path.name in names]


def _key(group: Group, made_with: object) -> object:
    return [made_with, [str(path) for path in group.files]]


def made_in_parts(
    draft: Path,
    groups: Sequence[Group],
    doing: str,
    make: Make,
    join: Make,
    *,
    made_with: object = None,
    is_whole: Callable[[Path], bool] = lambda _: True,
) -> bool:
    """False if the volume does not allow it. One pass, which needs half the room, may still do.

    Parts that were `made_with` something else are not used.
    """
    kept, is_first_try = kept_beside(draft), not finished(draft, groups, made_with)
    lookups.fresh_status(draft)  # a maker that finished first has removed it
    try:
        kept.mkdir(exist_ok=True)
        parts = []
        for number, group in enumerate(groups, 1):
            now = f"{doing}, part {number} of {len(groups)}"
            fill = functools.partial(_logged, now, make, group.files)
            parts.append(made_once(kept, "part", _key(group, made_with), now, fill, is_whole))
            if is_first_try and number == 1:
                _require_room(parts[0], sum(each.size for each in groups) / group.size)
        join(parts, draft)
    except FatalError:
        discard([kept])
        raise
    except OSError as error:
        # They may be another user's, or a maker that no lock keeps out may have given them up.
        if error.errno not in (*FULL, errno.EACCES) and were_begun(draft):
            raise
        discard([kept])
        lookups.fresh_status(draft)
        log.warning("%s in one pass, as its parts cannot be kept: %s", doing, error.strerror)
        return False
    return True


def _require_room(first: Path, times: float) -> None:
    """Finding out by filling the volume would waste the work, and fail other jobs' checkpoints."""
    size = size_of([first])
    needed = _ROOM_PER_BYTE * times * size
    if shutil.disk_usage(first).free + size < needed:
        raise OSError(errno.ENOSPC, f"they would need about {needed / 2**30:.1f} GiB")


def _logged(doing: str, make: Make, files: Sequence[Path], part: Path) -> None:
    log.info(doing)
    make(files, part)
