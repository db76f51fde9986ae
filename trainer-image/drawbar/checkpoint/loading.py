"""A load, in three stages that each end in agreement: match, read, hand over."""

import logging
import operator
import os
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from drawbar.checkpoint import signals
from drawbar.checkpoint.collect import check_keys
from drawbar.checkpoint.errors import StateMismatch, malformed, storage_errors
from drawbar.checkpoint.frameworks import call_to_its_end
from drawbar.checkpoint.manifest import FILES_FOLDER, Manifest, read_manifest
from drawbar.checkpoint.peers import Peers
from drawbar.checkpoint.reader import Own, Reader
from drawbar.checkpoint.replacement import (
    differ_at_one_path,
    minding_replacement,
    require_unreplaced,
    sighting,
)
from drawbar.checkpoint.restore import Finish, Matcher, loads_in_place, require_same_keys
from drawbar.checkpoint.routes import Router
from drawbar.checkpoint.targets import Targets
from drawbar.checkpoint.values import decode, is_stateful
from drawbar.checkpoint.verification import check_sizes, refresh_parents, share_out, verify_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    manifest: Manifest
    bytes: int  # that this rank read
    seconds: float
    io: str
    # Both are empty unless the world size has changed.
    skipped: tuple[str, ...]  # keys that were saved per rank, and were left as they are
    from_rank_zero: tuple[str, ...]  # other keys in which the ranks differed


@dataclass(frozen=True)
class LoadOptions:
    partial: bool = False
    read_files: Callable[[Path], object] | None = None
    may_skip: bool = True


def load_state(
    peers: Peers, router: Router, state: Mapping[str, Any], folder: Path, options: LoadOptions
) -> Loaded:
    began, moved = time.perf_counter(), router.meter.total
    peers.call = "a load"
    load = peers.agree(lambda: _Load(peers, router, state, folder, options))
    _require_no_mixture(peers, folder, load.manifest)
    io = peers.agree(lambda: signals.unless_interrupted(load.read))
    if read_files := options.read_files:
        peers.agree(lambda: call_to_its_end(read_files, folder / FILES_FOLDER, peers))
    peers.agree(load.hand_over)
    if load.from_rank_zero and peers.rank == 0:
        logger.warning(
            "%s differed between the %d ranks that saved %s; all %d now have the first rank's",
            ", ".join(load.from_rank_zero),
            load.manifest.world_size,
            folder,
            peers.size,
        )
    seconds = time.perf_counter() - began
    return Loaded(load.manifest, router.meter.total - moved, seconds, io, load.skipped, load.from_rank_zero)


def _require_no_mixture(peers: Peers, folder: Path, manifest: Manifest) -> None:
    if peers.decide(lambda: sighting(folder, manifest), lambda seen: [differ_at_one_path(seen)] * len(seen)):
        peers.agree(lambda: require_unreplaced(folder, manifest))


class _Load:
    def __init__(
        self, peers: Peers, router: Router, state: Mapping[str, Any], folder: Path, options: LoadOptions
    ) -> None:
        check_keys(state)
        self._peers, self._router, self._state, self._folder, self._options = (
            peers,
            router,
            state,
            folder,
            options,
        )
        self.manifest = manifest = read_manifest(folder)
        resized = manifest.world_size != peers.size
        with minding_replacement(folder, manifest):
            self._check_own_share_of_files()
            self._reader = Reader(router, folder, manifest)
            own = Own({}, {}) if resized else self._reader.own(peers.rank)
        absent = () if resized else own.absent
        trees = {key: tree for key, tree in {**manifest.state, **own.trees}.items() if key not in absent}
        saved_keys = [*trees, *(manifest.per_rank if resized else ())]

        # An empty state asks for everything, unless the checkpoint is there for a framework's files.
        keys = list(state) or ([] if options.read_files else saved_keys)
        offered = [key for key in saved_keys if key in keys or not options.partial]
        require_same_keys(offered, keys, str(folder), " (partial=True allows that)")
        self.skipped = tuple(key for key in keys if key not in trees)
        self.from_rank_zero = tuple(key for key in keys if resized and key in manifest.differing)
        if self.skipped and not options.may_skip:
            raise StateMismatch(
                f"{', '.join(self.skipped)} was saved for each of {manifest.world_size} ranks, and there "
                f"are now {peers.size}: leave it out with partial=True, and choose from read_per_rank()"
            )

        self._targets = Targets(ChainMap(own.tensors, manifest.tensors) if own.tensors else manifest.tensors)
        matcher = Matcher(self._targets, state)
        self._finishes: dict[str, Finish] = {}
        for key in (key for key in keys if key in trees):
            target = state.get(key)
            if not isinstance(state, MutableMapping) and not loads_in_place(target):
                raise StateMismatch(f"{key} is a plain value, and the state is a mapping that cannot change")
            with malformed(f"the saved value of {key} in {folder}"):
                saved = decode(trees[key])
            match = _match_per_rank if key in manifest.per_rank else Matcher.into
            self._finishes[key] = match(matcher, saved, target, (key,))

    def _check_own_share_of_files(self) -> None:
        manifest, options = self.manifest, self._options
        if options.read_files and not manifest.has_files:
            raise StateMismatch(f"{self._folder} holds no files that a framework wrote")
        if manifest.has_files and not options.read_files and not options.partial:
            raise StateMismatch(f"{self._folder} holds a framework's own files, and nothing would read them")
        share = list(manifest.files)[self._peers.rank :: self._peers.size]
        check_sizes(self._folder, {name: manifest.files[name] for name in share})

    def read(self) -> str:
        with minding_replacement(self._folder, self.manifest):
            if self._options.read_files:
                self._verify_frameworks_files()
            return self._reader.read(self._targets.requests)

    def _verify_frameworks_files(self) -> None:
        files, shards = self.manifest.files, set(self.manifest.shards)
        sizes = {name: record.size for name, record in files.items() if name not in shards}
        share = share_out(sizes, self._peers.size)[self._peers.rank]
        verify_files(self._folder, {name: files[name] for name in share}, self._router.meter)
        # The framework may read any of them on this rank.
        refresh_parents(self._folder, sizes)

    def hand_over(self) -> None:
        for key, finish in self._finishes.items():
            value = finish()
            if isinstance(self._state, MutableMapping):
                self._state[key] = value


def _match_per_rank(matcher: Matcher, saved: Any, target: Any, path: tuple[str]) -> Finish:
    if is_stateful(target) and not isinstance(target, torch.nn.Module | torch.optim.Optimizer):
        return matcher.stateful(saved, target, path, reuse=False)
    return matcher.into(saved, target, path)


def read_per_rank(folder: str | os.PathLike[str], key: str, ranks: Iterable[int] | None = None) -> list[Any]:
    """The value that each rank, or each of `ranks`, saved under a top-level key. Involves no other rank."""
    manifest = read_manifest(folder)
    if key not in manifest.keys:
        raise StateMismatch(f"{folder} lacks {key!r}")
    ranks = list(range(manifest.world_size) if ranks is None else map(operator.index, ranks))
    if unknown := [rank for rank in ranks if rank not in range(manifest.world_size)]:
        raise StateMismatch(
            f"{folder} was saved by {manifest.world_size} ranks, and has no rank {unknown[0]!r}"
        )
    reader = Reader(Router(), Path(folder), manifest)
    values, room = [], None
    with storage_errors(), minding_replacement(folder, manifest):
        reader.fetch_headers(ranks)
        for rank in ranks:
            own = reader.own(rank)
            targets = Targets(ChainMap(own.tensors, manifest.tensors), room)
            with malformed(f"the saved value of {key} in {folder}"):
                saved = None if key in own.absent else decode(own.trees.get(key, manifest.state.get(key)))
            finish = Matcher(targets, {}).rebuilt(saved, None, (key,))
            reader.read(targets.requests)
            values.append(finish())
            room = targets.room
    return values
