"""What differs between kinds of test cluster. Everything else is in `Cluster`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from e2e.cluster.builders import Builder
from e2e.cluster.images import Image


class Provider(ABC):
    name: str

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why this provider cannot run on this machine, or None."""

    @abstractmethod
    def builder(self) -> Builder: ...

    @abstractmethod
    def start(self, images: Sequence[Image]) -> None:
        """Starts the nodes and writes the kubeconfig. `images` will be loaded next, and may be prepared."""

    @abstractmethod
    def is_running(self) -> bool:
        """Whether the cluster that this checkout started still runs."""

    @abstractmethod
    def stop(self) -> None:
        """Removes whatever `start` made, from any checkout and however far it got."""

    @abstractmethod
    def load(self, image: Image) -> None:
        """Puts an image from the builder on every node that lacks it."""

    @abstractmethod
    def power_off(self, node: str) -> None:
        """Ends everything on the node at once. No peer is told: connections just go silent."""

    @abstractmethod
    def power_on(self, node: str) -> None: ...

    @abstractmethod
    def cut_off(self, node: str) -> None:
        """Drops the node's traffic. Its pods run on, and can still write to the volume."""

    @abstractmethod
    def reconnect(self, node: str) -> None: ...

    @abstractmethod
    def stop_api_server(self) -> None: ...

    @abstractmethod
    def start_api_server(self) -> None: ...

    @abstractmethod
    def as_root(self, script: str, *arguments: object) -> str:
        """Runs a shell script in the volume's root, where the operator's processes can be seen."""

    @abstractmethod
    def save_logs(self, folder: Path) -> None:
        """Copies the logs of Kubernetes' own programs and of the containers."""
