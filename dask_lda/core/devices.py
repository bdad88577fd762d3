"""Where the products run: NumPy on the host, or CuPy, which is optional, on a GPU."""

import functools
from typing import Any

import numpy as np

from dask_lda.errors import InputError


def is_on_gpu(values: Any) -> bool:
    return hasattr(type(values), "__cuda_array_interface__")


def to_host(values: Any) -> Any:
    return values.get() if is_on_gpu(values) else values


@functools.cache
def array_library(device: str) -> Any:
    """NumPy for "cpu". CuPy for "cuda", or an error that says what is lacking."""
    if device == "cpu":
        return np
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ImportError:
        problem = "CuPy is not installed"
    except RuntimeError as error:  # CuPy's errors for no driver and no device derive from it
        problem = f"CuPy finds no GPU ({error})"
    else:
        return cupy
    raise InputError(f'device is "cuda", but {problem} where the work runs. Use device="cpu" (--device cpu).')
