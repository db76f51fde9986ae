"""Makes a folder of the cache from groups of files, so that a restart repeats at most one group."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from drawbar import FatalError, lookups
from drawbar.durable import FULL
from drawbar.train.cache import discard, kept_beside, made_once, size_of

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # elsewhere only rank 0 logs its progress, but any one rank may be the maker

_LEAST_BYTES = 256 << 20  # of a group's files; each group starts its processes anew
_MOST_GROUPS = 1000


def in_groups(files: Sequence[Path], sizes: Sequence[int]) -> list[list[Path]]:
    enough = max(_LEAST_BYTES, sum(sizes) / _MOST_GROUPS)
    groups: list[list[Path]] = []
    filled = enough
    for path, size in zip(files, sizes, strict=True):
        if filled >= enough:
            groups.append([])
            filled = 0
        groups[-1].append(path)
        filled += size
    return groups


def were_begun(draft: Path) -> bool:
    lookups.refresh(kept := kept_beside(draft))
    return kept.exists()


@contextlib.contextmanager
def made_in_parts(
    draft: Path, groups: Sequence[Sequence[Path]], doing: str, make: Callable[[Sequence[Path], Path], object]
) -> Iterator[Iterable[Path]]:
    """A folder for each group, to be read in turn. They outlast a failure that a restart can mend."""
    kept = kept_beside(draft)
    try:
        lookups.fresh_status(draft)  # a maker that finished first has removed it
        kept.mkdir(exist_ok=True)
        parts = []
        for number, group in enumerate(groups, 1):
            now = f"{doing}, part {number} of {len(groups)}"
            fill = functools.partial(_logged, now, make, group)
            parts.append(made_once(kept, "part", [str(path) for path in group], now, fill))
        # Makers on other nodes may be reading them too, so they are used up only if a copy would not fit.
        yield _used_up(parts) if shutil.disk_usage(draft).free < 1.1 * size_of(parts) else parts
    except (FatalError, OSError) as error:
        # Other jobs' checkpoints need the room.
        if isinstance(error, FatalError) or error.errno in FULL:
            discard([kept])
        raise


def _logged(
    doing: str, make: Callable[[Sequence[Path], Path], object], group: Sequence[Path], part: Path
) -> None:
    log.info(doing)
    make(group, part)


def _used_up(parts: Iterable[Path]) -> Iterator[Path]:
    for part in parts:
        yield part
        discard([part])
