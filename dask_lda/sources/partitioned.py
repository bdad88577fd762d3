"""Rows in partitions whose lengths are not known until they are computed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from dask_lda.core.arrays import rounding_of
from dask_lda.core.rows import Naming, RowBlock
from dask_lda.core.selection import InputOptions, select_rows
from dask_lda.errors import InputError
from dask_lda.sources.base import Plan, Source, Span, SpanSize
from dask_lda.sources.feature_blocks import as_rows
from dask_lda.sources.grid_span import as_weights


@dataclass(frozen=True, repr=False)
class Partition(Span):
    """Rows that are in memory when the task starts. `sides` are their labels, weights and groups."""

    options: InputOptions
    naming: Naming
    first_row: int
    features: Any
    sides: Sequence[Any]

    def __iter__(self) -> Iterator[RowBlock]:
        n_rows = self.features.shape[0]
        for role, side in zip(("labels", "weights", "groups"), self.sides, strict=True):
            if side is not None and side.shape != (n_rows,):
                raise InputError(
                    f"{self.naming.part or 'a partition'} has {n_rows:,} rows of features but "
                    f"{len(side):,} {role}. Were they filtered alike? If so, call compute_chunk_sizes()."
                )
        labels, weights, groups = self.sides
        positions = range(self.first_row, self.first_row + n_rows)
        block = RowBlock(
            as_rows(self.features, 1), positions, labels, as_weights(weights), groups, self.naming
        )
        yield select_rows(block, self.options)


def _partition(options: InputOptions, number: int, features: Any, *sides: Any) -> Partition:
    return Partition(options, Naming(part=f"block {number}"), 0, features, sides)


class UnsizedArraySource(Source):
    """A 2-D Dask array of unknown chunk sizes, as filtering gives, and sides cut in the same places."""

    def __init__(self, features: Any, sides: Sequence[Any], options: InputOptions, sized: Any) -> None:
        """`sized` opens the same input once its chunk sizes have been computed."""
        self._features, self._sides, self._options, self._sized = (
            features.rechunk({1: -1}),
            sides,
            options,
            sized,
        )
        self.dtype = features.dtype
        self.rounding = np.full(features.shape[1], rounding_of(features.dtype))

    def plan(self, size: SpanSize) -> Plan:
        features, sides = self._features, self._sides
        spans = [
            Task(
                None,
                _partition,
                self._options,
                number,
                TaskRef((features.name, number, 0)),
                *(None if side is None else TaskRef((side.name, number)) for side in sides),
            )
            for number in range(features.numblocks[0])
        ]
        dependencies = [array for array in (features, *sides) if array is not None]
        return Plan(spans, ((math.nan,) * len(spans),), 0, dependencies=dependencies)

    def numbered(self) -> Source:
        source: Source = self._sized()
        return source
