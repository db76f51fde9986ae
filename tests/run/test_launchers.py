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


def test_sigterm_to_torchrun_loses_no_step_and_is_no_success(tmp_path):
    command = [*TORCHRUN, SCRIPT, "--directory", tmp_path, "--steps=100000", "--sleep=0.01"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as torchrun:
        output = "".join(torchrun.stdout.readline() for _ in range(3))
        torchrun.send_signal(signal.SIGTERM)
        output += torchrun.stdout.read()
    assert torchrun.returncode != 0
    assert "finished" not in output
    assert committed_steps(tmp_path)[-1] == int(re.findall(r"^step (\d+)", output, re.MULTILINE)[-1])
