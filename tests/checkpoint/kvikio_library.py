"""The real kvikio, as installed, or fetched with just what it needs to move host buffers."""

import ctypes
import ctypes.util
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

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
_CUFILE = "nvidia/*/lib/libcufile.so.0"
_PR_CAPBSET_DROP, _CAP_MKNOD = 24, 27


def fetch():
    """Returns the folder of the packages, and the libraries that must be loaded before them."""

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, *WHEELS], check=True)

    packages = _installed() or cached("kvikio", (WHEELS, sys.implementation.cache_tag), install)
    libraries = [next(packages.glob(_CUFILE))]
    if not (torch.cuda.device_count() or ctypes.util.find_library("cuda")):
        # kvikio asks the driver's library whether a buffer is on the host, even where there is no GPU.
        libraries.insert(0, next(conda_prefix("cuda-compat=13").rglob("libcuda.so.1")))
    return packages, libraries


def _installed():
    """A machine with a GPU may have no network."""
    spec = importlib.util.find_spec("kvikio")
    packages = spec and Path(spec.origin).parents[1]
    return packages if packages and any(packages.glob(_CUFILE)) else None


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
