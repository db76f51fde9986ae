"""One rank's part in a save: agree on a plan, write a shard, learn whether the whole was committed."""

import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import xxhash

from drawbar import lookups, memory
from drawbar.checkpoint import cuda, signals
from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.collect import Collected, Item, collect
from drawbar.checkpoint.coordinator import Coordinator
from drawbar.checkpoint.destinations import Destination, shard_name
from drawbar.checkpoint.errors import UnsupportedState
from drawbar.checkpoint.frameworks import call_to_its_end
from drawbar.checkpoint.garbage import not_collected
from drawbar.checkpoint.holdings import Holding, describe
from drawbar.checkpoint.manifest import FILES_FOLDER
from drawbar.checkpoint.peers import Peers
from drawbar.checkpoint.plan import pieces_of
from drawbar.checkpoint.reader import OWN_KEY
from drawbar.checkpoint.room import Demand, rooms
from drawbar.checkpoint.routes import Router
from drawbar.checkpoint.tensors import fingerprint
from drawbar.checkpoint.verification import list_files, seal_files, share_out
from drawbar.checkpoint.writer import Piece, ShardWriter, Written

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    bytes: int  # of all ranks
    seconds: float
    io: str
    committed: Any = None  # what the `commit` function returned


@dataclass(frozen=True)
class SaveOptions:
    step: int | None = None
    metadata: Mapping[str, Any] | None = None
    per_rank: Collection[str] = ()
    write_files: Callable[[Path], object] | None = None


@dataclass
class CachedPlan:
    coordinator: Coordinator
    holdings: list[Holding] | None = None
    pieces: list[tuple[str, Box]] = field(default_factory=list)
    doubtful: list[str] | None = None  # None on all ranks, or on none


class Save:
    """`begin` runs on the training thread, and `finish` on any."""

    def __init__(
        self, peers: Peers, router: Router, plan: CachedPlan, destination: Destination, options: SaveOptions
    ) -> None:
        self.copied = threading.Event()
        self._peers, self._router, self._plan = peers, router, plan
        self._destination, self._options = destination, options
        self._began = time.perf_counter()
        self._found = Collected()

    @not_collected()
    def begin(self, state: Mapping[str, Any], *, background: bool, overlap: bool) -> None:
        self._peers.call = "a save"
        try:
            order = self._peers.decide(lambda: self._offer(state, background), self._give_orders)
            if (share := order["share"]) is not None:
                self._plan.pieces = pieces_of(self._found.items, share)
                self._plan.doubtful = share["doubtful"]
            if self._plan.doubtful is not None:
                self._peers.decide(self._doubtful_prints, self._plan.coordinator.compare_meshes)
        except BaseException:
            self._plan.holdings = None
            self._discard()
            raise
        self._folder = Path(order["folder"])
        self._shard = shard_name(self._peers.rank, order["suffix"])
        found, self._found = self._found, Collected()
        own_keys = set(order["own_keys"])
        self._trees = {
            key: text for key, text in found.trees.items() if key in own_keys or self._peers.rank == 0
        }
        self._differing = list({found.items[name].key for name in order["own_tensors"]})
        self._write: Callable[[], Written]
        try:
            if self._peers.rank:
                lookups.refresh(self._folder)
            writer = self._writer(found, order, overlap)
            snapshot = partial(writer.snapshot, self.copied, found.trained, order["room"])
            self._write = signals.unless_interrupted(snapshot) if background else writer.write
        except Exception as error:
            # The other ranks are going ahead, and will hear of this when they have written their shards.
            self.copied.set()
            self._write = _raising(error)

    def _offer(self, state: Mapping[str, Any], background: bool) -> dict[str, Any]:
        options = self._options
        if isinstance(options.step, bool) or not isinstance(options.step, Integral | None):
            raise UnsupportedState(f"step is {options.step!r}, and must be an integer")
        try:
            self._metadata = json.dumps(dict(options.metadata or {}) if self._peers.rank == 0 else {})
        except (TypeError, ValueError) as error:
            raise UnsupportedState(f"metadata must be JSON: {error}") from None
        self._found = found = collect(state, options.per_rank)
        holdings = [
            Holding(
                name, item.local.dtype, item.local.shape, item.local.box, item.is_buffer, item.local.mesh_size
            )
            for name, item in found.items.items()
        ]
        changed, self._plan.holdings = holdings != self._plan.holdings, holdings
        compared = self._peers.size > 1
        if compared:
            cuda.finish_queued_work(item.local.tensor for item in found.items.values())
        prints = (
            fingerprint(item.local.tensor, item.is_bytes) if compared and not item.local.distributed else ""
            for item in found.items.values()
        )
        return {
            "path": str(self._destination.path),
            "holdings": describe(holdings) if changed else None,
            "prints": "".join(f"{text}," for text in prints),
            "trees": {key: xxhash.xxh3_128_hexdigest(text.encode()) for key, text in found.trees.items()},
            "per_rank": list(found.per_rank_trees),
            # Measured now, before any rank has begun to copy.
            "demand": _demand(found) if background else Demand({}, 0, 0),
        }

    def _doubtful_prints(self) -> str:
        items = self._found.items
        return " ".join(fingerprint(items[name].local.tensor, False) for name in self._plan.doubtful or ())

    def _give_orders(self, offers: list[dict[str, Any]]) -> list[dict[str, Any]]:
        orders = self._plan.coordinator.orders(offers)
        paths = [offer["path"] for offer in offers]
        if other := next((path for path in paths if path != paths[0]), None):
            logger.warning(
                "The ranks save together in %s, and not in %s (alone=True gives each its own)",
                paths[0],
                other,
            )
        folder, suffix = self._destination.prepare()
        if self._options.write_files:
            (folder / FILES_FOLDER).mkdir()
        return [
            {**order, "folder": str(folder), "suffix": suffix, "room": room}
            for order, room in zip(orders, rooms([Demand(*offer["demand"]) for offer in offers]), strict=True)
        ]

    def _writer(self, found: Collected, order: dict[str, Any], overlap: bool) -> ShardWriter:
        def piece(name: str, item: Item, box: Box) -> Piece:
            local = item.local
            tensor = local.tensor if box == local.box else local.tensor[box.within(local.box).slices()]
            can_wait = overlap and local.identity in found.optimized and not item.original.is_inference()
            return Piece(name, tensor, item.original if can_wait else None)

        own = {name: found.items[name] for name in order["own_tensors"]} | found.per_rank_items
        pieces = [piece(name, found.items[name], box) for name, box in self._plan.pieces]
        pieces += [piece(name, item, item.local.box) for name, item in own.items()]
        trees = {
            key: found.trees[key] for key in order["own_keys"] if key in found.trees
        } | found.per_rank_trees
        described = {
            "state": {key: json.loads(text) for key, text in trees.items()},
            "absent": [key for key in order["own_keys"] if key not in found.trees],
            "tensors": {name: [item.local.dtype, item.local.shape] for name, item in own.items()},
        }
        metadata = {"format": "pt", OWN_KEY: json.dumps(described, separators=(",", ":"))}
        return ShardWriter(self._router, self._folder / self._shard, pieces, metadata)

    def finish(self) -> Saved:
        try:
            report = self._write_shard if self._options.write_files is None else self._write_shard_and_files()
            size, io, committed = self._peers.decide(report, self._commit)
        except BaseException:
            self._discard()
            raise
        return Saved(size, time.perf_counter() - self._began, io, committed)

    def _write_shard(self) -> dict[str, Any]:
        try:
            record, io = signals.unless_interrupted(self._write)
        finally:
            del self._write
            self.copied.set()
        files = {self._shard: record}
        return {
            "shard": self._shard,
            "files": files,
            "io": io,
            "trees": self._trees,
            "differing": self._differing,
        }

    def _write_shard_and_files(self) -> Callable[[], dict[str, Any]]:
        """The shards go first. If the framework recreates a folder that was fenced off, they are missed."""
        write_files, peers, folder = self._options.write_files, self._peers, self._folder
        assert write_files
        report = peers.agree(self._write_shard)

        def share_files(_: object) -> list[list[str]]:
            if not (sizes := list_files(folder)):
                logger.warning("The save function wrote no file to its folder, so the checkpoint holds none")
            return share_out(sizes, peers.size)

        share = peers.decide(lambda: call_to_its_end(write_files, folder / FILES_FOLDER, peers), share_files)
        return lambda: {**report, "files": report["files"] | seal_files(folder, share, self._router.meter)}

    def _commit(self, reports: list[dict[str, Any]]) -> list[Any]:
        options = self._options
        step = None if options.step is None else int(options.step)
        manifest = self._plan.coordinator.write_manifest(
            self._folder, reports, step, self._metadata, has_files=options.write_files is not None
        )
        return [(manifest.bytes, manifest.io, self._destination.commit())] * len(reports)

    def _discard(self) -> None:
        if self._peers.rank == 0:
            with suppress(OSError):
                self._destination.discard()


def _demand(found: Collected) -> Demand:
    holds = sum(item.local.tensor.nbytes for item in (*found.items.values(), *found.per_rank_items.values()))
    return Demand(memory.free_by_pool(), holds, found.coming_gradients, found.offloaded_gradients)


def _raising(error: Exception) -> Callable[[], Written]:
    def fail() -> Written:
        raise error

    return fail
