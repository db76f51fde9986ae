"""What `Run` keeps in a manifest's metadata, beside the script's own."""

import json
from dataclasses import dataclass
from typing import Any

from drawbar_api import wire

KEY = "drawbar"
MAX_BARRIERS = 16


@dataclass(frozen=True)
class Record:
    job_uid: str = ""
    kept_seconds: float = 0
    barriers: tuple[wire.BarrierOutcome, ...] = ()  # the latest that were honoured
    rewound_to: int | None = None  # for a folder that has lost its owner's record

    def to_json(self) -> Any:
        return json.loads(wire.encode(self))


def read_record(metadata: dict[str, Any], job_uid: str) -> Record:
    """Another job's time and barriers are not this one's."""
    record = _decoded(metadata)
    return record if record.job_uid == job_uid else Record(job_uid)


def recorded_rewind(metadata: dict[str, Any]) -> int | None:
    return _decoded(metadata).rewound_to


def _decoded(metadata: dict[str, Any]) -> Record:
    try:
        return wire.decode(Record, json.dumps(metadata.get(KEY, {})))
    except wire.WireError:
        return Record()
