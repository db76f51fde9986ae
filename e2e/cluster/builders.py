"""Two programs that build a Dockerfile: Docker, and buildah where there is no engine."""

import resource
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from e2e.cluster.shell import run
from e2e.cluster.tools import cache_root, conda_prefix, debian_file, debian_root


class Builder(ABC):
    @abstractmethod
    def has(self, image: str) -> bool: ...

    @abstractmethod
    def _build(self, *arguments: object) -> None: ...

    def build(
        self, image: str, dockerfile: Path, context: Path, arguments: Mapping[str, str], *flags: str
    ) -> None:
        build_arguments = (f"--build-arg={name}={value}" for name, value in arguments.items())
        self._build("--tag", image, "--file", dockerfile, *build_arguments, *flags, context)


class Docker(Builder):
    def has(self, image: str) -> bool:
        return run("docker", "image", "inspect", image, check=False).returncode == 0

    def _build(self, *arguments: object) -> None:
        run("docker", "build", *arguments)


class Buildah(Builder):
    """Keeps its images in the cache. Builds see no network, and their mounts end with them."""

    def __init__(self) -> None:
        self._prefix = conda_prefix("buildah=1.43")
        # buildah refuses to start without its network helper, though these builds never call it.
        self._helpers = debian_file(debian_root("netavark"), "usr/lib/podman/netavark").parent
        self._policy = f"--signature-policy={self._prefix}/etc/containers/policy.json"

    def _command(self) -> list[str]:
        store = cache_root() / "buildah"
        # buildah keeps some state in /var/lib and /run, wherever its store is.
        private = 'mkdir -p "$0" && mount --bind "$0" /var/lib && mount -t tmpfs tmpfs /run && exec "$@"'
        return [
            *("unshare", "--mount", "--net", "sh", "-c", private, f"{store}/var"),
            *("env", f"CONTAINERS_HELPER_BINARY_DIR={self._helpers}", f"{self._prefix}/bin/buildah"),
            f"--root={store}/root",
            f"--runroot={store}/run",
            "--storage-driver=overlay",
        ]

    def has(self, image: str) -> bool:
        return run(*self._command(), "inspect", "--type=image", image, check=False).returncode == 0

    def _build(self, *arguments: object) -> None:
        # Left alone, buildah raises these limits, which even root may not be allowed to do.
        limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
        kept = [f"--ulimit={name}={resource.getrlimit(limit)[0]}" for name, limit in limits.items()]
        run(*self._command(), "build", self._policy, "--isolation=chroot", "--pull=never", *kept, *arguments)

    def export(self, image: str, destination: str, *flags: str) -> None:
        run(*self._command(), "push", self._policy, *flags, image, destination)
