"""What a job's checkpoints record of its data, and what to say when it goes on with something else."""

from collections.abc import Iterator, Mapping
from typing import Any

from drawbar import FatalError
from drawbar.train.corpus import Corpus
from drawbar_api.train import Train

SHIFT = "order_shift"
_DIGESTS = ("corpus", "corpus_mask")


def data_record(corpus: Corpus, spec: Train) -> dict[str, Any]:
    return {
        "corpus": corpus.digest,
        "corpus_mask": corpus.mask_digest,
        "corpus_size": corpus.summary,
        "order": {
            "seed": spec.seed,
            "sequenceLength": spec.sequence_length,
            "globalBatch": spec.global_batch,
            "data.validationFraction": spec.data.validation_fraction,
        },
    }


def shift_at(step: int, saved: Mapping[str, Any], global_batch: int) -> int:
    """For `Batches`, so that the data goes on from where the checkpoint of that step left it."""
    before = saved.get("order", {}).get("globalBatch", global_batch)
    return int(saved.get(SHIFT, 0) + step * (before - global_batch)) if step else 0


def data_changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    # Checkpoints of earlier releases have no digest of the mask.
    return "corpus" not in saved or any(saved.get(name, now[name]) != now[name] for name in _DIGESTS)


def data_warnings(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    if data_changed(saved, now):
        before = f": it was {saved['corpus_size']}" if "corpus_size" in saved else ""
        yield f"the data is not what it was when the checkpoint was written{before}"
    for name, value in now["order"].items():
        if name != "globalBatch" and (old := saved.get("order", {}).get(name, value)) != value:
            yield (
                f"train.{name} was {old} and is now {value}, which gives the data another order: "
                "some of it will be repeated, and some skipped"
            )


def require_steps_ahead(start: int, steps: int) -> None:
    """For `initFrom`. A job's own `steps` may be lowered to end it."""
    if start > steps:
        raise FatalError(
            "BadInitFrom",
            f"initFrom starts at step {start}, which is past train.steps ({steps}): "
            "raise that, or set initFrom.weightsOnly to start at step 0",
        )
