"""What the loops of one term of leadership share."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from drawbar_operator.channel.server import AgentServer
from drawbar_operator.control.folders import FolderClaims
from drawbar_operator.kube.cache import Cache
from drawbar_operator.kube.client import Api
from drawbar_operator.kube.effects import Effects
from drawbar_operator.metrics.vitals import Vitals
from drawbar_operator.pods import PodSettings
from drawbar_operator.settings import Settings

# A longer gap between two looks at the clock means that this process, not the agents, was away.
_STALL_SECONDS = 4


@dataclass
class Context:
    settings: Settings
    pod_settings: PodSettings
    api: Api
    cache: Cache
    effects: Effects
    agents: AgentServer
    vitals: Vitals
    folders: FolderClaims
    placement_wanted: asyncio.Event = field(default_factory=asyncio.Event)
    # Jobs that are due a look only because time has passed, by the call that wakes each.
    ticks: asyncio.Queue[Callable[[], None]] = field(default_factory=asyncio.Queue)
    listening_since: float = field(default_factory=time.time)
    _last_look: float = field(default_factory=time.time)

    def now(self) -> float:
        now = time.time()
        if abs(now - self._last_look) > _STALL_SECONDS:
            self.listening_since = now
        self._last_look = now
        return now
