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

    def to_json(self) -> Any:
        return json.loads(wire.encode(self))


def read_record(metadata: dict[str, Any], job_uid: str) -> Record:
    """Another job's time and barriers are not this one's."""
    try:
        record = wire.decode(Record, json.dumps(metadata.get(KEY, {})))
    except wire.WireError:
        record = Record()
    return record if record.job_uid == job_uid else Record(job_uid)
