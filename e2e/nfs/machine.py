"""Boots Debian's kernel in QEMU, with no network card, and runs one command of this machine's in it."""

import platform
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from e2e.cluster.shell import ClusterError, Unavailable, run
from e2e.cluster.tools import cached, debian_environment, debian_file, debian_root, unpack_debs

HERE = Path(__file__).parent
_KERNEL = "linux-image-amd64"
_PROGRAMS = "busybox-static e2fsprogs iproute2 kmod nfs-kernel-server qemu-system-x86"
_MODULES = "virtio_pci 9pnet_virtio 9p overlay loop crc32c_generic ext4 bridge veth nfsd nfsv3 nfsv4"
_FIRMWARE = ("usr/share/qemu/linuxboot_dma.bin", "usr/share/seabios/bios-256k.bin")
_MOST_SECONDS = 1800


def run_in_guest(command: Sequence[str]) -> int:
    """The command runs as the guest's root, in this folder. Nothing that it writes reaches this machine."""
    if sysconfig.get_platform() != "linux-x86_64" or platform.freedesktop_os_release()["ID"] != "debian":
        raise Unavailable("the NFS machine is made of Debian's packages for x86-64")
    programs, kernel = debian_root(*_PROGRAMS.split()), _kernel()
    (image,) = kernel.glob("boot/vmlinuz-*")
    environment = debian_environment(programs)
    with tempfile.TemporaryDirectory(prefix="drawbar-nfs-") as scratch:
        ramdisk = Path(scratch, "ramdisk")
        _pack(ramdisk, programs, _modules(programs, kernel, image), _script(command, programs))
        qemu = [
            *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
            # One CPU: with two, QEMU 7.2 can keep running code that the kernel has since patched, and hang.
            *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", "4G"),
            *(part for file in _FIRMWARE for part in ("-L", str(debian_file(programs, file).parent))),
            *("-kernel", str(image), "-initrd", str(ramdisk)),
            *("-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off no_timer_check"),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,multidevs=remap,readonly=on"),
            *("-virtfs", f"local,path={scratch},mount_tag=out,security_model=none"),
        ]
        environment["QEMU_MODULE_DIR"] = f"{environment['LD_LIBRARY_PATH']}/qemu"
        try:
            subprocess.run(qemu, env=environment, stdin=subprocess.DEVNULL, timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise ClusterError(f"the NFS machine was still running after {_MOST_SECONDS} s") from None
        status = Path(scratch, "status")
        if not status.exists() or not status.read_text():
            raise ClusterError("the NFS machine ended before its command did")
        return int(status.read_text())


def _kernel() -> Path:
    """Fetched even if this machine has one, which may be built without the modules."""
    key = (_KERNEL, platform.freedesktop_os_release()["VERSION_CODENAME"])
    return cached("kernel", key, lambda folder: unpack_debs((_KERNEL,), folder, self_contained=True))


def _modules(programs: Path, kernel: Path, image: Path) -> Path:
    """A folder of the kernel's modules, whose names sort in the order of loading."""
    version = image.name.removeprefix("vmlinuz-")
    # kmod acts by the name it is called, and the package's links to it are absolute.
    kmod = partial(run, executable=debian_file(programs, "bin/kmod"), env=debian_environment(programs))

    def fill(folder: Path) -> None:
        kmod("depmod", "--basedir", kernel, version)
        query = ("--dirname", kernel, "--set-version", version, "--show-depends", "--all", *_MODULES.split())
        lines = kmod("modprobe", *query).stdout.splitlines()
        files = dict.fromkeys(Path(line.split()[1]) for line in lines if line.startswith("insmod "))
        for index, file in enumerate(files):
            shutil.copy(file, folder / f"{index:03d}-{file.name}")

    return cached("modules", (image, _MODULES), fill)


def _script(command: Sequence[str], programs: Path) -> str:
    variables = {**debian_environment(programs), "HOME": Path.home(), "DRAWBAR_NFS_GUEST": 1}
    lines = [
        ["export", *(f"{name}={value}" for name, value in variables.items())],
        ["sh", str(HERE / "serve.sh")],
        ["cd", str(Path.cwd())],
        command,
    ]
    return "\n".join(map(shlex.join, lines))


def _pack(ramdisk: Path, programs: Path, modules: Path, script: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "bin").mkdir()
        shutil.copy(debian_file(programs, "bin/busybox"), root / "bin")
        shutil.copy(HERE / "init.sh", root / "init")
        shutil.copytree(modules, root / "modules")
        (root / "command").write_text(script)
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        run(root / "bin/busybox", "cpio", "-o", "-H", "newc", "-F", ramdisk, input=names, cwd=root)
