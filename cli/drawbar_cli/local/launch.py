"""The command and environment of a worker's first process."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from drawbar import link
from drawbar.agent.command import expand
from drawbar.cores import usable_cores
from drawbar_api import names, wire
from drawbar_api.job import TrainingJob
from drawbar_cli.local.gpus import Allotment
from drawbar_cli.local.manifest import resolve_env
from drawbar_operator import orders
from drawbar_operator.pods.worker import Gang, per_pod_environment

LOOPBACK = "127.0.0.1"
# The caller may itself be part of a job.
_NOT_INHERITED = (
    link.LINK_ENV,
    names.CHECKPOINT_DIR_ENV,
    names.CHECKPOINTING_ENV,
    names.SIMULATED_GPUS_ENV,
    names.TRAIN_ENV,
)


def with_this_interpreter(command: Sequence[str]) -> tuple[str, ...]:
    return (sys.executable, *command[1:]) if re.fullmatch("python3?", command[0]) else tuple(command)


@dataclass(frozen=True)
class Launch:
    job: TrainingJob
    volume: Path
    allotment: Allotment

    def agent(self, index: int, socket: str, token_file: Path) -> tuple[Sequence[str], dict[str, str]]:
        variables = self.variables({})
        variables |= {names.OPERATOR_ENV: f"unix:{socket}", names.TOKEN_FILE_ENV: str(token_file)}
        return [sys.executable, "-P", "-m", "drawbar.agent"], self._environment(index, variables)

    def per_pod(self, index: int, gang: Gang, port: int) -> tuple[Sequence[str], dict[str, str]]:
        own = per_pod_environment(self.job, index, gang, LOOPBACK) | {"PET_MASTER_PORT": str(port)}
        if checkpointing := orders.checkpointing(self.job, str(self.volume)):
            own[names.CHECKPOINTING_ENV] = wire.encode(checkpointing).decode().strip()
        variables = self.variables(own)
        command = [expand(word, variables) for word in self.job.spec.command or ()]
        return with_this_interpreter(command), self._environment(index, variables)

    def variables(self, own: Mapping[str, str]) -> dict[str, str]:
        """Those that the pod's spec would hold."""
        known = {names.GPUS_ENV: str(self.job.spec.workers.gpus_per_worker), "PYTHONUNBUFFERED": "1", **own}
        if self.allotment.simulated:
            known[names.SIMULATED_GPUS_ENV] = "1"
        if self.job.folder:
            known[names.CHECKPOINT_DIR_ENV] = str(self.volume / self.job.folder)
        return resolve_env(self.job.spec.env, known, os.environ)

    def _environment(self, index: int, variables: Mapping[str, str]) -> dict[str, str]:
        defaults = {"GLOO_SOCKET_IFNAME": "lo"}
        if (workers := len(self.allotment.devices)) > 1:
            # Each worker would otherwise take every core, as it may in a pod.
            cores = usable_cores() // (workers * self.job.spec.workers.ranks)
            defaults["OMP_NUM_THREADS"] = str(max(1, cores))
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        environment = defaults | inherited | dict(variables)
        # So that `torchrun`, and `python` in a shell's script, are this installation's too.
        path = [str(Path(sys.executable).parent), environment.get("PATH", os.defpath)]
        return environment | {
            "PATH": os.pathsep.join(path),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, self.allotment.devices[index])),
        }
