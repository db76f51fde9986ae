"""Chooses the checkpoint that an attempt starts from, the same on every rank, and loads it."""

import datetime
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drawbar import checkpoint, lookups
from drawbar.checkpoint.peers import Peers as CheckpointPeers
from drawbar.folder import Staging, committed_steps, step_name
from drawbar.folder.layout import is_checkpoint, step_of
from drawbar.run.peers import Peers
from drawbar.run.record import KEY, Record, read_record
from drawbar.run.state import RANDOM, State
from drawbar.run.survey import overlooked
from drawbar.signs import FatalError
from drawbar_api import wire


@dataclass
class Restored:
    step: int = 0
    path: Path | None = None
    commit: wire.Commit | None = None  # if the checkpoint is the job's own
    metadata: dict[str, Any] = field(default_factory=dict)
    record: Record = field(default_factory=Record)
    exact: bool = False  # the generators were restored too


@dataclass
class Restorer:
    settings: wire.Checkpointing
    peers: Peers
    checkpointer: checkpoint.Checkpointer
    staging: Staging | None  # rank 0's
    state: State
    notes: list[str]

    def restore(self) -> Restored:
        """Moves nothing until a checkpoint has loaded, so a job that cannot start can be mended."""
        damage: dict[int, str] = {}
        restored = self._newest_sound(damage) or self._first_start()
        self.notes += self.peers.on_leader(lambda: self._clear_the_way(damage))
        return restored

    @property
    def _folder(self) -> Path:
        return Path(self.settings.root, self.settings.folder)

    def _newest_sound(self, damage: dict[int, str]) -> Restored | None:
        steps = self.peers.on_leader(self._candidates)
        for step in reversed(steps):
            try:
                return self._load(self._folder / step_name(step), step)
            except checkpoint.Damaged as error:
                damage[step] = str(error)
        if damage:
            which, advice = "", "move them away to start over"
            if self.peers.on_leader(lambda: committed_steps(self._folder)) != steps:  # a rewind hides some
                which, advice = f" up to step {steps[-1]}", "change rewindTo"
            raise FatalError(
                "CheckpointsDamaged",
                f"every checkpoint in {self.settings.folder}{which} is damaged ({len(damage)} in all); "
                f"repair one, or {advice}. {step_name(steps[-1])}: {damage[steps[-1]]}",
            )
        return None

    def _candidates(self) -> list[int]:
        assert self.staging is not None
        return self.staging.steps_after_rewind(self.settings.rewind_to)

    def _first_start(self) -> Restored:
        if self.settings.init_from is not None:
            return self._init_from(self.settings.init_from)
        meant = self.settings.rewind_to == 0
        if note := self.peers.on_leader(lambda: "" if meant else overlooked(self._folder)):
            self.notes.append(note)
        return Restored(record=Record(self.settings.job_uid))

    def _clear_the_way(self, damage: dict[int, str]) -> list[str]:
        assert self.staging is not None
        notes = [] if self.settings.rewind_to is None else [self.staging.rewind(self.settings.rewind_to)]
        for step, why in damage.items():
            self.staging.set_aside(step, "damaged", why)
            notes.append(f"{step_name(step)} is damaged and was set aside: {why}")
        return [note for note in notes if note]

    def _init_from(self, relative: str) -> Restored:
        path = Path(self.settings.root, relative)
        self.peers.on_leader(lambda: _require_checkpoint(path, relative, self._folder))
        try:
            if not self.settings.init_weights_only:
                restored = self._load(path, None)
                restored.commit, restored.record = None, Record(self.settings.job_uid)
                return restored
            if not self.state.modules:
                raise FatalError("BadInitFrom", "initFrom.weightsOnly needs a Run that was given a model")
            loaded = self._call_load(dict(self.state.modules), path, partial=True)
        except checkpoint.Damaged as error:
            raise FatalError("BadInitFrom", f"initFrom {relative} is damaged: {error}") from error
        self.notes.append(f"took the weights alone from {relative}")
        return Restored(0, path, None, _own_metadata(loaded.manifest), Record(self.settings.job_uid))

    def _load(self, path: Path, step: int | None) -> Restored:
        keys = self.peers.on_leader(lambda: _saved_keys(path, step))
        state = self.state.whole
        if RANDOM not in keys:  # written by `drawbar.checkpoint.save`
            del state[RANDOM]
        with self.state.restoring_loaders():
            loaded = self._call_load(state, path, read_files=self.state.load)
            if loaded.manifest.world_size != self.peers.size:
                self._resize(loaded, path)
        step = loaded.manifest.step or 0
        commit = wire.Commit(
            step,
            os.path.relpath(path, self.settings.root),
            datetime.datetime.fromisoformat(loaded.manifest.time).timestamp(),
            loaded.manifest.bytes,
            io=loaded.manifest.io,
        )
        record = read_record(loaded.manifest.metadata or {}, self.settings.job_uid)
        exact = RANDOM in state and RANDOM not in loaded.skipped
        return Restored(step, path, commit, _own_metadata(loaded.manifest), record, exact)

    def _call_load(self, state: dict[str, Any], path: Path, **options: Any) -> checkpoint.Loaded:
        try:
            return self.checkpointer.load(state, path, **options)
        except (checkpoint.StateMismatch, checkpoint.UnsupportedState, checkpoint.NewerFormat) as error:
            raise FatalError("CheckpointMismatch", f"cannot restore {path}: {error}") from error

    def _resize(self, loaded: checkpoint.Loaded, path: Path) -> None:
        targets = {name: self.state.objects[name] for name in loaded.skipped if name != RANDOM}
        old_rank = self.peers.rank % loaded.manifest.world_size

        def read() -> dict[str, list[Any]]:
            return {
                name: checkpoint.read_per_rank(
                    path, name, None if hasattr(target, "load_resized") else [old_rank]
                )
                for name, target in targets.items()
            }

        # Ranks read different shards, so none may change an object until all know that theirs were sound.
        states = CheckpointPeers(self.peers.group).agree(read)
        note = f"saved by {loaded.manifest.world_size} ranks and resumed on {self.peers.size}"
        note += ", so the random generators start from the script's seeds"
        for name, target in targets.items():
            if hasattr(target, "load_resized"):
                target.load_resized(states[name])
            else:
                target.load_state_dict(states[name][0])
                note += f"; {name} goes on from an old rank's position, which may repeat or skip data"
        for name in loaded.from_rank_zero:
            note += f"; {name} differed between the ranks, and all got rank 0's"
        self.notes.append(note)


def _saved_keys(path: Path, step: int | None) -> tuple[str, ...]:
    try:
        manifest = checkpoint.read_manifest(path)
    except checkpoint.NewerFormat as error:
        raise FatalError("CheckpointMismatch", f"cannot restore {path}: {error}") from error
    if step is not None and manifest.step != step:
        raise checkpoint.Damaged(f"its manifest is of step {manifest.step}")
    return tuple(manifest.keys)


def _own_metadata(manifest: checkpoint.Manifest) -> dict[str, Any]:
    return {key: value for key, value in (manifest.metadata or {}).items() if key != KEY}


def _require_checkpoint(path: Path, relative: str, own_folder: Path) -> None:
    lookups.refresh(path)
    if not path.is_dir():
        raise FatalError("BadInitFrom", f"initFrom {relative} is no folder on the checkpoint volume")
    if steps := committed_steps(path):
        raise FatalError(
            "BadInitFrom",
            f"initFrom {relative} is a job's folder: name a checkpoint in it, such as {step_name(steps[-1])}",
        )
    if path.resolve().parent == own_folder.resolve() and step_of(path.resolve()) is not None:
        raise FatalError(
            "BadInitFrom", f"rewindTo would set {relative} aside: for initFrom, copy it to another folder"
        )
    if (path / "config.json").exists() and not is_checkpoint(path):
        raise FatalError(
            "BadInitFrom",
            f"initFrom {relative} is a Hugging Face folder: name a step-N folder, or use model.pretrained",
        )
