"""The real kvikio, fetched into the cache with just what it needs to move host buffers."""

import ctypes
import ctypes.util
import os
import subprocess
import sys

import torch

from e2e.cluster.tools import cached, conda_prefix

CUDA = (torch.version.cuda or "13").partition(".")[0]
# With their dependencies, these would bring CuPy and gigabytes of CUDA.
WHEELS = (
    f"kvikio-cu{CUDA}==26.10.*",
    f"libkvikio-cu{CUDA}==26.10.*",
    "nvidia-cufile-cu12" if CUDA == "12" else "nvidia-cufile==1.*",
    "rapids-logger==0.3.*",
    "cuda-pathfinder==1.*",
)
_PR_CAPBSET_DROP, _CAP_MKNOD = 24, 27


def fetch():
    """Returns the folder of the packages, and the libraries that must be loaded before them."""

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, *WHEELS], check=True)

    packages = cached("kvikio", (WHEELS, sys.implementation.cache_tag), install)
    libraries = [next(packages.rglob("libcufile.so.0"))]
    if not ctypes.util.find_library("cuda"):
        # kvikio asks the driver's library whether a buffer is on the host, even where there is no GPU.
        libraries.insert(0, next(conda_prefix("cuda-compat=13").rglob("libcuda.so.1")))
    return packages, libraries


def activate(packages, libraries):
    """Makes kvikio importable in this process and its children. It cannot be undone."""
    # In a child of root, cuFile would otherwise leave /dev/nvidiactl on a machine that has no GPU.
    ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_MKNOD))
    for library in libraries:
        ctypes.CDLL(str(library))
    sys.path.append(str(packages))
    _extend("PYTHONPATH", [packages])
    _extend("LD_LIBRARY_PATH", [library.parent for library in libraries])


def _extend(variable, folders):
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *map(str, folders)]))
