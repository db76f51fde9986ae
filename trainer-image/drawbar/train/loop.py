"""The built-in trainer, from top to bottom."""

import logging
import time
from collections.abc import Mapping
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
    join(ranks)  # another worker may still be tokenizing, and torch has its own limit for this wait
    with timed():
        _check_same_data(ranks, sources.corpus.digest ^ sources.corpus.mask_digest)
        learner = build_learner(model, spec, ranks)

    digests = {"corpus": sources.corpus.digest, "corpus_mask": sources.corpus.mask_digest}
    began_as = origin(spec, saving.root if (saving := job_checkpointing()) else VOLUME_ROOT)
    metadata = sources.description | digests | {"origin": began_as}
    with drawbar.Run(model=learner.model, optimizer=learner.optimizer, metadata=metadata) as run:
        if run.restored_own:
            require_same_origin(run.restored_metadata.get("origin"), began_as)
        if run.resumed_from is None:
            _give_first_weights(model, spec, cache)
        elif ranks.rank == 0 and run.completed and _data_changed(run.restored_metadata, digests):
            log.warning("the data is not what it was when the checkpoint was written")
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
            "DataDiffers", "train.data gives the workers different tokens: all must see the same files"
        )


def _data_changed(saved: Mapping[str, Any], digests: dict[str, int]) -> bool:
    # Checkpoints of earlier releases have no digest of the mask.
    return "corpus" not in saved or any(saved.get(name, now) != now for name, now in digests.items())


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
