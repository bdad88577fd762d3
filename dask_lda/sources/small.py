"""A few rows in a plain array, for which planning would take longer than the work."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from dask.task_spec import DataNode

from dask_lda.core.arrays import Array, rounding_of
from dask_lda.core.rows import RowBlock
from dask_lda.sources.base import Plan, Source, Span, SpanSize

MOST_ROWS = 256


class SmallArray(Source, Span):
    """Unlabelled rows that are their own only span."""

    is_lazy, is_local = False, True

    def __init__(self, rows: Array) -> None:
        self._rows, self.dtype, self.n_rows = rows, rows.dtype, len(rows)
        self.rounding = np.full(rows.shape[1], rounding_of(rows.dtype))

    @staticmethod
    def suits(rows: Any, n_features: int) -> bool:
        plain = type(rows) is np.ndarray and rows.dtype.char in "fd"
        return plain and rows.shape[1:] == (n_features,) and len(rows) <= MOST_ROWS

    def plan(self, size: SpanSize) -> Plan:
        return Plan([DataNode(None, self)], ((len(self._rows),),), 0)

    def __iter__(self) -> Iterator[RowBlock]:
        yield RowBlock(self._rows, range(len(self._rows)))
