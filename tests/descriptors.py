from pathlib import Path


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))
