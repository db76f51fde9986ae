"""`drawbar run` as a process, the way a user starts it."""

import json
import os
import re
import subprocess
import sys
import textwrap

from drawbar.agent import processes
from tests.agent.harness import PATIENCE, is_alive, wait_for


def manifest(**spec):
    return {
        "apiVersion": "drawbar.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "j"},
        "spec": spec,
    }


def script(code, **spec):
    """A job that starts at once, because nothing is imported ahead."""
    recovery = {"preload": []} | spec.pop("recovery", {})
    return manifest(command=["python", "-c", textwrap.dedent(code)], recovery=recovery, **spec)


class LocalRun:
    def __init__(
        self, folder, job, *options, env=None, stderr=None, program=(sys.executable, "-m", "drawbar_cli")
    ):
        number = len(list(folder.glob("*.json")))
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        (folder / f"{number}.json").write_text(json.dumps(job))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*program, "run", f"{number}.json", "--dir", "volume", *options],
                cwd=folder,
                env=os.environ | (env or {}),
                stdout=out,
                stderr=stderr or err,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def printed(self, pattern, count=1):
        def matches():
            ended = self.process.poll() is not None
            found = re.findall(pattern, self.out, re.MULTILINE)
            assert len(found) >= count or not ended, self.out + self.err
            return len(found) >= count and found

        return wait_for(matches, lambda: self.out + self.err)

    def pid(self, rank):
        return int(self.printed(rf"rank {rank} is process (\d+)")[-1])

    def agent_of(self, rank):
        return processes.inspect(self.pid(rank)).parent

    def status(self, exit_code):
        """Waits for the end, and checks that nothing outlives it."""
        below = processes.descendants(self.process.pid) if self.process.poll() is None else []
        assert self.process.wait(3 * PATIENCE) == exit_code, self.out + self.err
        assert not any(map(is_alive, below))
        return json.loads(self.out.splitlines()[-1])

    def close(self):
        if self.process.poll() is None:
            for pid in processes.descendants(self.process.pid):
                processes.send(pid, 9)
            self.process.kill()
            self.process.wait()
