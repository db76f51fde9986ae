"""Getting images onto seven nodes without unpacking torch seven times, or even once per cluster.

The large layers are unpacked once into a containerd root in the cache, the seed. A new node gets a copy
of the seed's two databases and links to its layers. Loading an image then sends only what the node lacks.
"""

import io
import json
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from e2e.cluster.builders import Buildah
from e2e.cluster.images import build_from_folder
from e2e.cluster.sandbox.host import environment, system_programs
from e2e.cluster.shell import ClusterError, run, step, wait_for
from e2e.cluster.tools import cache_root, cached, debian_file, fingerprint, locked

BLOBS = "io.containerd.content.v1.content/blobs/sha256"
SNAPSHOTS = "io.containerd.snapshotter.v1.overlayfs/snapshots"
DATABASES = ("io.containerd.metadata.v1.bolt/meta.db", "io.containerd.snapshotter.v1.overlayfs/metadata.db")
SEED_CONFIG = """
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""


def pause_image(builder: Buildah) -> str:
    def fill(root: Path) -> None:
        shutil.copy(debian_file(system_programs(), "bin/busybox"), root / "sleep")

    root = cached("pause", system_programs().name, fill)
    return build_from_folder(builder, "pause", root, 'ENTRYPOINT ["/sleep", "2147483647"]')


def seed(builder: Buildah, images: Sequence[str]) -> Path:
    def fill(root: Path) -> None:
        with step("Unpacking the images' dependencies (once)"), tempfile.TemporaryDirectory() as scratch:
            socket, config = Path(scratch, "containerd.sock"), Path(scratch, "config.toml")
            config.write_text(SEED_CONFIG)
            isolated = ("setpriv", "--pdeathsig=KILL", "unshare", "--mount", "--net")
            flags = (
                f"--config={config}",
                f"--root={root}",
                f"--state={scratch}/state",
                f"--address={socket}",
            )
            command = (*isolated, "containerd", "--log-level=fatal", *flags)
            with subprocess.Popen(command, env=environment()) as containerd:
                try:
                    for image in images:
                        _store_uncompressed(builder, image)
                        load(builder, image, socket, root)
                finally:
                    containerd.terminate()

    return cached("seed", (images, system_programs().name), fill)


def clone(seed: Path, root: Path) -> None:
    for folder in (BLOBS, SNAPSHOTS):
        (root / folder).mkdir(parents=True)
        for entry in (seed / folder).iterdir():
            (root / folder / entry.name).symlink_to(entry)
    for database in DATABASES:
        (root / database).parent.mkdir(exist_ok=True)
        shutil.copy(seed / database, root / database)


def load(builder: Buildah, image: str, socket: Path, root: Path) -> None:
    """Imports the image into the containerd that listens on `socket` and keeps its files in `root`."""
    ctr = ("ctr", f"--address={socket}", "--namespace=k8s.io", "images")
    wait_for(f"containerd at {socket}", socket.exists)
    if image in run(*ctr, "list", "--quiet", env=environment()).stdout.split():
        return
    manifest = _export(builder, image)
    content = json.loads(manifest.read_bytes())
    parts = [manifest.with_name(_hex(part["digest"])) for part in (content["config"], *content["layers"])]
    entry = {
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "digest": f"sha256:{manifest.name}",
        "size": manifest.stat().st_size,
        "annotations": {"io.containerd.image.name": image},
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*ctr, "import", "-"], env=environment(), **pipes) as importer:
        # If ctr gives up early, its own message says more than the broken pipe does.
        with (
            suppress(BrokenPipeError),
            tarfile.open(fileobj=importer.stdin, mode="w|", bufsize=1 << 20) as tar,
        ):
            tar.copybufsize = 1 << 20
            _add_json(tar, "oci-layout", {"imageLayoutVersion": "1.0.0"})
            _add_json(tar, "index.json", {"schemaVersion": 2, "manifests": [entry]})
            for blob in (manifest, *parts):
                if not (root / BLOBS / blob.name).exists():
                    tar.add(blob, f"blobs/sha256/{blob.name}")
        _, complaint = importer.communicate()
    if importer.returncode:
        raise ClusterError(f"importing {image} failed: {complaint.decode(errors='replace')}")


def _layout() -> Path:
    layout = cache_root() / "layout"
    (layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    return layout


def _store_uncompressed(builder: Buildah, image: str) -> None:
    """An export to an OCI layout compresses every layer, unless it finds the plain layer there already."""
    with locked("layout"), tempfile.TemporaryDirectory(dir=_layout()) as folder:
        builder.export(image, f"dir:{folder}", "--disable-compression")
        for blob in Path(folder).glob("?" * 64):
            blob.rename(_layout() / "blobs/sha256" / blob.name)


def _export(builder: Buildah, image: str) -> Path:
    """The image's manifest, in a folder that holds its other blobs too."""
    layout = _layout()
    digest_file = layout / f"{fingerprint(image)}.digest"
    with locked("layout"):
        if not (digest_file.exists() and digest_file.read_text()):
            # Only the blobs are used, and an index that was left half-written would stop the export.
            (layout / "index.json").unlink(missing_ok=True)
            builder.export(image, f"oci:{layout}", f"--digestfile={digest_file}")
    return layout / "blobs/sha256" / _hex(digest_file.read_text())


def _hex(digest: str) -> str:
    return digest.strip().removeprefix("sha256:")


def _add_json(tar: tarfile.TarFile, name: str, value: object) -> None:
    data = json.dumps(value).encode()
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))
