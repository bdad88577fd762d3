"""Large temporary arrays whose memory is used again.

Fresh pages cost as much as the arithmetic done on them, and Dask's workers tell malloc to give
every large array's pages back at once.
"""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAST_BYTES = 2**16
MOST_KEPT_BYTES = 192 * 2**20  # for each thread

_this_thread = threading.local()

# glibc maps fresh pages for every array that is larger than any freed so far, up to 32 MiB. This is freed.
np.empty(2**25 - 2**16, np.uint8)


@dataclass(eq=False)
class _Buffer:
    memory: memoryview
    lease: Callable[[], object] = lambda: None


def recycled(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Like `np.empty`. The memory is handed out again once no array refers to it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not LEAST_BYTES <= size <= MOST_KEPT_BYTES // 2:
        return np.empty(shape, dtype)
    kept: list[_Buffer] = vars(_this_thread).setdefault("buffers", [])
    for buffer in reversed(kept):  # the last used is the likeliest to be in the cache
        if size <= len(buffer.memory) <= 2 * size and buffer.lease() is None:
            kept.remove(buffer)
            break
    else:
        buffer = _Buffer(np.empty(size + size // 16, np.uint8).data)  # compressed chunks vary a little
        while sum(len(other.memory) for other in kept) + len(buffer.memory) > MOST_KEPT_BYTES:
            del kept[0]
    kept.append(buffer)
    # Every view of an array over a memoryview has that array as its base, and so keeps it alive.
    lease = np.frombuffer(buffer.memory, dtype, math.prod(shape))
    buffer.lease = weakref.ref(lease)
    return lease.reshape(shape)
