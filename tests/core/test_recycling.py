import numpy as np
import pytest

from dask_lda.core.recycling import recycled


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.parametrize(
    "hold", [lambda a: a, lambda a: a[3:].T[1], lambda a: np.frombuffer(a[1], "u1"), memoryview]
)
def test_memory_is_handed_out_again_only_when_nothing_refers_to_it(hold):
    array = recycled((300, 300), "f8")
    first, held = address(array), hold(array)
    del array
    other = recycled((300, 300), "f8")
    assert address(other) != first
    del held
    assert first in [address(array) for array in [recycled((300, 300), "f8") for _ in range(8)]]
