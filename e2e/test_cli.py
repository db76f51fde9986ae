"""One job, looked after with the commands alone."""

import contextlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from threading import Thread

import pytest
from click.testing import CliRunner

from drawbar_cli.app import app
from e2e.cluster import wait_for
from e2e.cluster.shell import run
from e2e.jobs import gpus

TEXT = "[/bold] $(id) \x1b]0;title\x07\x1b[2J end"
SPELLED_OUT = r"[/bold] $(id) \x1b]0;title\x07\x1b[2J end"
# Colours, erasing a line, moving up, and hiding the cursor.
OWN_ESCAPES = re.compile(r"\x1b\[([0-9;]*m|2K|1A|\?25[lh])")


class Terminal:
    """A program on a pseudo-terminal, and all that it has sent there."""

    def __init__(self, command, environment):
        self._ours, theirs = pty.openpty()
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        self._received = bytearray()
        self._reader = Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError), os.fdopen(self._ours, "rb", buffering=0) as output:
            while chunk := output.read(65536):
                self._received += chunk

    @property
    def text(self):
        return OWN_ESCAPES.sub("", self._received.decode(errors="replace")).replace("\r", "")

    def exit_status(self):
        self.process.wait(60)
        self._reader.join(60)
        return self.process.returncode


@pytest.fixture
def environment(cluster):
    base = cluster.environment()
    path = f"{Path(sys.executable).parent}{os.pathsep}{base['PATH']}"
    return base | {"PATH": path, "TERM": "xterm", "COLUMNS": "200", "LINES": "60"}


@pytest.fixture
def on_terminal(environment):
    opened = []

    def start(line):
        opened.append(Terminal(line.split(), environment))
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.process.kill()
        terminal.process.wait()


def test_a_job_is_watched_saved_suspended_and_resumed_and_its_text_stays_text(
    cluster, jobs, environment, on_terminal
):
    def drawbar(line, status=0):
        result = CliRunner().invoke(app, [*line.split(), "--kubeconfig", str(cluster.kubeconfig)])
        assert result.exit_code == status, result.output
        return result.stdout

    spec = {"workers": gpus(2), "checkpoint": {"everySteps": 10**6}, "recovery": {"preload": []}}
    job = jobs.train("tended", env={"TEXT": TEXT}, script="talkative.py", **spec)
    watch, follow = on_terminal("drawbar status tended --watch"), on_terminal("drawbar logs tended -f")
    job.wait_phase("Running")

    requested = drawbar("checkpoint tended").strip()
    assert job.checkpoints() == [int(requested.removeprefix("default/tended/step-"))]
    shown = run("kubectl", "drawbar", "status", "tj/tended", "-n", "default", env=environment).stdout
    assert shown.startswith("default/tended  Running  attempt 1") and requested in shown
    for index, node in job.nodes().items():
        assert re.search(rf" {index} +{node} +Running", shown)
    assert re.search(r"^default +tended +Running +2/2", drawbar("status -A"), re.MULTILINE)
    assert re.findall(rf"^\[(\d)\] .*says {re.escape(SPELLED_OUT)}$", drawbar("logs tended"), re.M) == [
        "0",
        "1",
    ]
    assert drawbar("logs tended --worker 1 --tail 1").count("\n") == 1
    wait_for("both logs to be followed", lambda: follow.text.count("attempt 1 says") == 2)

    suspended = drawbar("suspend tended")
    saved = f"default/tended/step-{job.checkpoints()[-1]:09}"
    assert suspended == f"Suspended tended. Its checkpoint is {saved}.\n" and saved != requested
    assert drawbar("checkpoint tended") == f"{saved}\n"
    assert drawbar("resume tended") == f"Resumed tended from {saved}.\n"
    wait_for("a loss curve", lambda: re.search("│[\u2800-\u28ff]{20}", watch.text))

    job.touch("fatal")
    assert (watch.exit_status(), follow.exit_status()) == (1, 0)
    lines = re.findall(rf"^\[(\d)\] .*attempt (\d) says {re.escape(SPELLED_OUT)}$", follow.text, re.M)
    assert sorted(lines) == [("0", "1"), ("0", "2"), ("1", "1"), ("1", "2")]
    assert "░ 0%" in watch.text and "BadData" in watch.text and "[/bold] $(id)" in watch.text
    everything = [watch.text, follow.text, drawbar("status"), drawbar("status tended -o json", status=1)]
    everything += [cluster.kubectl("get", "tj", "tended", "-o", "wide").stdout]
    for text in everything:
        assert text.replace("\n", "").replace("\t", "").isprintable(), text
