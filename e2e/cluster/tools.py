"""Programs from conda-forge and the system's package archive, unpacked into a cache and never installed."""

import asyncio
import fcntl
import hashlib
import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster.shell import ClusterError, run, step

KUBERNETES = "1.34.3"


def cache_root() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drawbar"
    root.mkdir(parents=True, exist_ok=True)
    return root


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@contextmanager
def locked(name: str) -> Iterator[None]:
    with (cache_root() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled once for this key.

    It is filled in place, because conda packages remember their path. A marker written last tells a
    whole folder from an interrupted one.
    """
    folder = cache_root() / f"{kind}-{fingerprint(key)}"
    with locked(folder.name):
        if not (folder / ".complete").exists():
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder


def conda_prefix(*specs: str) -> Path:
    """A conda environment that holds these conda-forge packages. Programs are in its `bin`."""
    return cached("conda", sorted(specs), lambda folder: install_conda(specs, folder))


def install_conda(specs: tuple[str, ...], folder: Path, *, runs_at: str | None = None) -> None:
    import rattler  # slow to import, and needed only once

    async def install() -> None:
        store = cache_root() / "rattler"
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=store / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            folder,
            cache_dir=store / "packages",
            show_progress=False,
            alternative_target_prefix=runs_at,
        )

    with step(f"Fetching {', '.join(specs)} from conda-forge"):
        asyncio.run(install())


def client_programs() -> Path:
    """The folder that holds kubectl and helm."""
    return conda_prefix(f"kubernetes-client={KUBERNETES}", "kubernetes-helm=4") / "bin"


def debian_root(*packages: str) -> Path:
    """These packages, and whatever they need that this machine lacks. Run them with `debian_environment`."""
    key = (sorted(packages), platform.freedesktop_os_release()["VERSION_CODENAME"])
    return cached("debs", key, lambda folder: unpack_debs(packages, folder, self_contained=False))


def debian_file(root: Path, relative: str) -> Path:
    """A package's file: in `root` if the package was fetched, and else this machine's own."""
    return root / relative if (root / relative).exists() else Path("/", relative)


def debian_environment(root: Path) -> dict[str, str]:
    return {
        "PATH": f"{root}/usr/bin:{root}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LD_LIBRARY_PATH": f"{root}/usr/lib/{sysconfig.get_config_var('MULTIARCH')}",
    }


def unpack_debs(packages: tuple[str, ...], root: Path, *, self_contained: bool) -> None:
    """Unpacks packages of this machine's release, with apt state of our own so that the system's is kept."""
    with step(f"Fetching {', '.join(packages)} with apt"), tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "sources.list").write_text(_distribution_source())
        options = {
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
            "Acquire::Retries": "3",
            "Debug::NoLocking": "true",
            "Dir::Cache": state,
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::lists": state / "lists",
        }
        if self_contained:
            options["Dir::State::status"] = os.devnull
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for package in (state / "archives").glob("*.deb"):
            unpack = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
            run("bash", "-o", "pipefail", "-c", unpack, "unpack", package, root)


def _distribution_source() -> str:
    """The distribution's own archive, through the mirror that this machine uses."""
    release = platform.freedesktop_os_release()
    codename = release["VERSION_CODENAME"]
    targets = run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)").stdout
    mirrors = [
        uri for suite, _, uri in (line.partition(" ") for line in targets.splitlines()) if suite == codename
    ]
    if not mirrors:
        raise ClusterError(f"apt has no source for {codename}")
    components = "main universe" if release["ID"] == "ubuntu" else "main"
    return f"deb {mirrors[0]} {codename} {components}\n"
