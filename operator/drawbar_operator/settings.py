"""The operator's settings. The chart passes them as one JSON value."""

import os
import socket

from pydantic import ConfigDict, Field

from drawbar_api.base import Duration, Model
from drawbar_api.spec import Level
from drawbar_api.units import parse_duration
from drawbar_operator.lifecycle import Timings
from drawbar_operator.placement import DEFAULT_LEVELS
from drawbar_operator.pods import PodSettings


class Settings(Model):
    model_config = ConfigDict(frozen=False)

    name: str = "drawbar"  # of its Lease, and the stem of its Secret's
    namespace: str = "drawbar-system"
    identity: str = Field(default_factory=socket.gethostname)
    namespaces: list[str] = Field(default=[])  # whose jobs it runs; empty for all
    agent_address: str = ""
    agent_port: int = 8443
    http_port: int = 8080
    bind_address: str | None = None  # None: every address
    trainer_image: str = "drawbar-trainer"
    trainer_pull_policy: str = ""
    trainer_pull_secrets: list[str] = Field(default=[])
    simulated_gpus: bool = False
    levels: dict[Level, list[str]] = Field(default={})
    silence_timeout: Duration = "15s"
    grow_after: Duration = "1m"
    straggler_after: Duration = "1m"
    progress_interval: Duration = "10s"
    audit_interval: Duration = "2m"
    log_level: str = "INFO"

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls.model_validate_json(os.environ.get("DRAWBAR_SETTINGS", "{}"))

    def serves(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces

    def level_keys(self) -> dict[str, tuple[str, ...]]:
        return {**DEFAULT_LEVELS, **{level: tuple(keys) for level, keys in self.levels.items()}}

    def timings(self) -> Timings:
        return Timings(*map(parse_duration, (self.silence_timeout, self.grow_after, self.straggler_after)))

    def pod_settings(self, certificate: str) -> PodSettings:
        return PodSettings(
            trainer_image=self.trainer_image,
            image_pull_policy=self.trainer_pull_policy,
            image_pull_secrets=tuple(self.trainer_pull_secrets),
            operator_address=self.agent_address,
            operator_ca=certificate,
            simulated_gpus=self.simulated_gpus,
        )
