import json
import math

import pytest

from drawbar_api import wire
from tests.tables import table

REPORT = wire.Report(
    attempt=3,
    state="Failed",
    prepared="abc",
    resumed=wire.Resumed(4, "a/step-4", "a note"),
    progress=wire.Progress(7, 100, 2.5, compute_seconds=0.25),
    commit=wire.Commit(6, "a/step-6", 1.5, 2**40, io="gds"),
    barrier=wire.BarrierOutcome("id", 6),
    failure=wire.Failure("Hang", "two\nlines é 🙂", 2.5, rank=0, secondary=True),
)
DIRECTIVE = wire.Directive(
    program=wire.Program("abc", ("python", "$(HOME) 'x'"), 8, preload=()),
    checkpointing=wire.Checkpointing(
        "/checkpoints", "a", "default/a", "uid", 1.0, rewind_to=0, gds="Required"
    ),
    attempt=wire.Attempt(3, 1, 2, "fd00::1", 29500),
    barrier=wire.Barrier("id", stop=True),
    exit=0,
)


@pytest.mark.parametrize("message", [wire.Hello("token"), wire.Report(), wire.Directive(), REPORT, DIRECTIVE])
def test_a_message_is_one_line_and_comes_back_the_same(message):
    line = wire.encode(message)

    assert line.index(b"\n") == len(line) - 1
    assert wire.decode(type(message), line) == message


def test_a_newer_peers_fields_are_skipped_at_any_depth():
    newer = json.loads(wire.encode(REPORT)) | {"temperature": [1]}
    newer["progress"]["power"] = {"watts": 700}

    assert wire.decode(wire.Report, json.dumps(newer)) == REPORT


def test_the_least_that_version_1_sent_is_still_enough():
    """A field added later needs a default, or an upgrade would cut running jobs off."""
    report = """{"resumed": {"step": 0}, "progress": {"step": 1}, "barrier": {"id": "b"},
        "commit": {"step": 1, "path": "p", "time": 0},
        "failure": {"reason": "R", "message": "m", "time": 0}}"""
    directive = """{"program": {"revision": "r", "command": ["x"], "ranks": 1},
        "barrier": {"id": "b", "stop": true},
        "checkpointing": {"root": "/", "folder": "f", "job": "j", "job_uid": "u", "job_created": 0},
        "attempt": {"number": 1, "worker": 0, "workers": 1, "master_addr": "a", "master_port": 1}}"""

    assert wire.decode(wire.Report, report).progress == wire.Progress(1)
    assert wire.decode(wire.Directive, directive).program == wire.Program("r", ("x",), 1)


@table(
    "line, named",
    {
        "nothing": (b"\n", "Report"),
        "a cut line": (b'{"attempt": 1', "Report"),
        "bytes that are no text": (b"\xff\xfe\xfd", "Report"),
        "a list": (b"[]", "Report"),
        "a number in quotes": (b'{"attempt": "1"}', "attempt"),
        "a truth value for a number": (b'{"attempt": true}', "attempt"),
        "null where a value is needed": (b'{"state": null}', "state"),
        "an unknown state": (b'{"state": "Dancing"}', "state"),
        "a step too large to store": (b'{"progress": {"step": 9007199254740992}}', "step"),
        "a loss too large for a float": (
            b'{"progress": {"step": 1, "loss": 1' + b"0" * 400 + b"}}",
            "Report",
        ),
        "a missing field": (b'{"commit": {"step": 1, "time": 0}}', "path"),
        "nesting without end": (b"[" * 60_000, "Report"),
    },
)
def test_it_refuses(line, named):
    with pytest.raises(wire.WireError, match=named):
        wire.decode(wire.Report, line)


def test_only_a_loss_may_be_a_number_that_spoils_sums():
    sent = wire.Progress(
        1, loss=math.nan, validation_loss=math.inf, step_seconds=math.nan, kept_seconds=1e308
    )

    got = wire.decode(wire.Progress, wire.encode(sent))

    assert math.isnan(got.loss)
    assert (got.validation_loss, got.step_seconds, got.kept_seconds) == (math.inf, 0, 0)


def test_text_that_cannot_be_stored_is_replaced():
    assert wire.decode(wire.Report, wire.encode(wire.Report(activity="a\udc80b"))).activity == "a?b"
