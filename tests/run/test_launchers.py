"""The example script, with no agent, under the real torchrun."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from drawbar.folder import committed_steps

SCRIPT = Path(__file__).parents[2] / "examples/scripts/run_loop.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def launch(folder, *arguments):
    command = [*TORCHRUN, SCRIPT, "--directory", folder, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def steps_in(output):
    return [int(step) for step in re.findall(r"^step (\d+)", output, re.MULTILINE)]


def test_sigterm_to_torchrun_loses_no_step_and_is_no_success(tmp_path):
    with launch(tmp_path, "--steps=100000", "--sleep=0.01") as first:
        output = "".join(first.stdout.readline() for _ in range(3))
        first.send_signal(signal.SIGTERM)
        output += first.stdout.read()
    last = steps_in(output)[-1]
    assert first.returncode != 0
    assert "finished" not in output
    assert committed_steps(tmp_path)[-1] == last

    with launch(tmp_path, f"--steps={last + 2}") as second:
        output = second.stdout.read()
    assert (second.returncode, steps_in(output)) == (0, [last + 1, last + 2])
