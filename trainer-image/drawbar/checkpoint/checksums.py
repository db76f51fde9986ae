"""One checksum for each block of a file, so that a rank can check just the part that it reads.

xxh3 is the quickest on a CPU, but is sequential. dot64 is a weighted sum, which a GPU computes in place,
so that data on its way through GPUDirect Storage never has to visit the host.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import xxhash

from drawbar.checkpoint.lanes import chunks

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BLOCK = 1 << 20
DIGITS = 16
XXH3 = "xxh3"
DOT64 = "dot64"
ALGORITHMS = (XXH3, DOT64)


def checksums(data: memoryview, algorithm: str) -> str:
    """The checksums of the blocks of `data`, joined, in hexadecimal."""
    blocks = (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))
    if algorithm == XXH3:
        return "".join(map(xxhash.xxh3_64_hexdigest, blocks))
    return hexadecimal(map(_dot64, blocks))


def summers(data: memoryview, stride: int, algorithm: str) -> list[Callable[[], str]]:
    """`checksums` in strides, as a call for each. For single blocks and xxh3, the calls run no Python."""
    function: Callable[[memoryview], str] = functools.partial(checksums, algorithm=algorithm)
    if algorithm == XXH3 and stride == BLOCK:
        function = xxhash.xxh3_64_hexdigest
    parts = chunks(len(data), stride)
    return [functools.partial(function, data[start : start + size]) for start, size in parts]


def hexadecimal(sums: Iterable[int]) -> str:
    return "".join(f"{value % 2**64:016x}" for value in sums)


@functools.cache
def dot64_weights() -> "NDArray[np.int64]":
    """One weight for each 32-bit word of a block. They are odd, so no change to a single word goes unseen."""
    import numpy as np

    stream = hashlib.shake_128(b"drawbar dot64").digest(BLOCK // 4 * 8)
    weights: NDArray[np.int64] = np.frombuffer(stream, "<i8") | np.int64(1)
    return weights


def _dot64(block: memoryview) -> int:
    import numpy as np

    words = np.frombuffer(bytes(block) + bytes(-len(block) % 4) if len(block) % 4 else block, "<i4")
    return int(np.dot(words.astype(np.int64), dot64_weights()[: len(words)]))
