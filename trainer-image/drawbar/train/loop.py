"""The built-in trainer, from top to bottom."""

import json
import logging
import time
from pathlib import Path
from typing import Any

import drawbar
from drawbar import FatalError
from drawbar.run.settings import job_checkpointing
from drawbar.signs import timed
from drawbar.train import hub
from drawbar.train.batches import Batches, prefetched
from drawbar.train.cache import cache_root
from drawbar.train.learner import Learner, build_learner
from drawbar.train.origin import origin, require_same_origin
from drawbar.train.output import check_output, write_output
from drawbar.train.pretrained import load_pretrained
from drawbar.train.ranks import Ranks, find_ranks, join
from drawbar.train.resuming import SHIFT, data_record, data_warnings, require_steps_ahead, shift_at
from drawbar.train.skeleton import build_skeleton
from drawbar.train.sources import gather_sources
from drawbar.train.weights import randomize
from drawbar_api.names import VOLUME_ROOT
from drawbar_api.train import Train

log = logging.getLogger(__name__)

_LOG_SECONDS = 2


def train(spec: Train) -> None:
    with timed():
        ranks, cache = find_ranks(), cache_root()
        check_output(spec)
        sources = gather_sources(spec, cache)
        batches = Batches(sources.corpus, spec, ranks.rank, ranks.world_size)
        model = build_skeleton(sources.config)
    for warning in sources.corpus.earlier_warnings if ranks.rank == 0 else ():
        log.warning(warning)
    join(ranks)  # another worker may still be tokenizing, and torch has its own limit for this wait
    with timed():
        _check_same_data(ranks, sources.corpus.digest ^ sources.corpus.mask_digest)
        learner = build_learner(model, spec, ranks)

    volume = saving.root if (saving := job_checkpointing()) else VOLUME_ROOT
    metadata = sources.description | data_record(sources.corpus, spec) | {"origin": origin(spec, volume)}
    with drawbar.Run(model=learner.model, optimizer=learner.optimizer, metadata=metadata) as run:
        batches.shift = shift_at(run.completed, run.restored_metadata, spec.global_batch)
        run.metadata[SHIFT] = batches.shift
        log.info("the data is %s; %s", sources.corpus.summary, batches.summary)
        if run.resumed_from is None:
            _give_first_weights(model, spec, cache)
        elif run.restored_own:
            require_same_origin(run.restored_metadata.get("origin"), metadata["origin"], volume)
        else:
            require_steps_ahead(run.completed, spec.steps)
        if ranks.rank == 0:
            _warn_of_changes(run, spec, metadata)
        if run.completed >= spec.steps:  # only the output is left to do
            _validate(run, learner, batches, run.completed)
        coming = prefetched(batches.training, range(run.completed, spec.steps))
        logged = -float("inf")
        for step in run.steps(spec.steps):
            batch, done = next(coming), step + 1
            loss = learner.step(step, batch)
            run.report(loss=loss, tokens=batch.tokens)
            if ranks.rank == 0 and (time.monotonic() - logged >= _LOG_SECONDS or done == spec.steps):
                log.info("step %d/%d: loss %.4f", done, spec.steps, loss)
                logged = time.monotonic()
            if done % spec.validation.every_steps == 0 or done == spec.steps:
                _validate(run, learner, batches, done)
    if ranks.rank == 0:
        with timed():
            write_output(run, spec)


def _check_same_data(ranks: Ranks, digest: int) -> None:
    if ranks.least(digest, -digest) != [digest, -digest]:
        raise FatalError(
            "DataDiffers",
            "train.data gives the ranks different tokens: all must see the same files, at the same size",
        )


def _warn_of_changes(run: "drawbar.Run", spec: Train, now: dict[str, Any]) -> None:
    saved = run.restored_metadata
    for warning in data_warnings(saved, now) if run.completed else ():
        log.warning(warning)
    if run.completed > spec.steps:
        log.warning("the job is past train.steps, so its model is that of step %d", run.completed)
    if not run.restored_own and saved.get("origin", now["origin"]) != now["origin"]:
        log.warning("initFrom's weights are of another train.model: %s", json.dumps(saved["origin"]))


def _give_first_weights(model: Any, spec: Train, cache: Path) -> None:
    if spec.model.pretrained is None:
        with drawbar.activity("initializing the weights"):
            randomize(model, spec.seed)
    else:
        folder = hub.fetch_weights(spec.model.pretrained, spec.model.revision, cache)
        with drawbar.activity("reading the pretrained weights"):
            load_pretrained(model, folder)


def _validate(run: "drawbar.Run", learner: Learner, batches: Batches, done: int) -> None:
    if (loss := learner.validate(batches.validation())) is not None:
        run.report(validation_loss=loss)
        log.info("step %d: validation loss %.4f", done, loss)
