import multiprocessing
import os
import signal
import socket
import subprocess
import sys

import pytest

import drawbar
from drawbar import link, signs
from drawbar_api import names, wire
from tests.run.support import Agent, until


def rank_process(code):
    """Runs `code` as an agent would, and returns how it ended and what it said."""
    agents_end, ranks_end = socket.socketpair()
    with agents_end, ranks_end:
        environment = os.environ | {link.LINK_ENV: link.address(ranks_end), "RANK": "5"}
        ended = subprocess.run(
            [sys.executable, "-c", "import drawbar, os, sys\nfrom drawbar import link\n" + code],
            env=environment,
            pass_fds=[ranks_end.fileno()],
            capture_output=True,
            text=True,
        )
        ranks_end.close()
        reader = link.RankReader()
        while data := agents_end.recv(1 << 16):
            reader.feed(data)
    return ended, reader.state


def test_the_last_step_before_a_sigkill_is_known():
    ended, state = rank_process("for step in range(43): link.current().step(step)\nos.kill(os.getpid(), 9)")
    assert (ended.returncode, state.progress.step) == (-signal.SIGKILL, 42)


def test_an_uncaught_fatal_error_reaches_the_agent_without_torch():
    ended, state = rank_process(
        "assert 'torch' not in sys.modules\nraise drawbar.FatalError('BadData', 'a.jsonl:3: no text')"
    )
    failure = state.failure
    assert (failure.reason, failure.message, failure.rank) == ("BadData", "a.jsonl:3: no text", 5)
    assert failure.fatal
    assert ended.returncode == 1
    assert "BadData: a.jsonl:3: no text" in ended.stderr


def test_a_fatal_error_that_was_caught_does_not_make_a_later_crash_fatal():
    ended, state = rank_process("try: raise drawbar.FatalError('A', 'b')\nexcept Exception: pass\n1 / 0")
    assert (ended.returncode, state.failure) == (1, None)


def test_a_reason_is_one_word():
    with pytest.raises(ValueError, match="CamelCase"):
        drawbar.FatalError("the data is bad", "BadData")


def test_with_no_agent_a_fatal_error_becomes_the_termination_message(tmp_path, monkeypatch):
    monkeypatch.setattr(signs, "TERMINATION_LOG", tmp_path / "log")
    monkeypatch.setattr(link, "_links", {})
    monkeypatch.setenv(names.ATTEMPT_ENV, "1")
    signs.TERMINATION_LOG.touch()
    signs.report_fatal(drawbar.FatalError("BadData", "é" * 5000))
    # Kubernetes keeps 4096 bytes of it.
    assert wire.decode(wire.Failure, signs.TERMINATION_LOG.read_bytes()[:4096]).reason == "BadData"


def test_an_agent_that_stops_reading_never_blocks_a_rank_and_catches_up():
    with Agent() as agent:
        agent.link.update(progress=wire.Progress(0))
        for step in range(50_000):
            agent.link.step(step)
        agent.link.update(save_error="full")
        until(lambda: agent.state.save_error == "full")
        assert agent.state.progress.step == 49_999


def test_a_child_that_has_only_the_variable_does_not_take_another_file_for_the_link(monkeypatch):
    monkeypatch.setattr(link, "_links", {})
    one, other = socket.socketpair()
    with one, other:
        monkeypatch.setenv(link.LINK_ENV, f"{one.fileno()}:{os.fstat(other.fileno()).st_ino}")
        assert not link.current().connected
        with pytest.raises(drawbar.FatalError, match="AgentUnreachable"):
            drawbar.Run()


def test_a_forked_child_says_nothing_to_the_agent():
    with Agent():
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(link.current().connected))
        child.start()
        child.join()
    assert child.exitcode == 0


def test_the_reader_skips_garbage_and_joins_split_lines():
    reader = link.RankReader()
    for byte in b"\xff{\n" + wire.encode(link.RankState(activity="saving")) + b"7\n" + b"9" * 5000 + b"\n":
        reader.feed(bytes([byte]))
    assert (reader.state.activity, reader.state.progress.step) == ("saving", 7)


def test_watched_work_is_named_and_counts_as_life_while_it_changes(tmp_path):
    download = tmp_path / "download"
    with Agent() as agent:
        with drawbar.activity("downloading", watch=lambda: download.stat().st_size):
            assert agent.state.activity == "downloading"
            for size in (1, 2):
                pulse = until(lambda: agent.state.pulse)
                download.write_bytes(bytes(size))
                until(lambda pulse=pulse: agent.state.pulse > pulse)
        assert agent.state.activity == ""
