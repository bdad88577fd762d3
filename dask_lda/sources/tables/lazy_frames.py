"""Dask frames whose rows are chosen or joined, or that hold vectors. Each partition goes through Arrow."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.base import compute
from dask.delayed import delayed

from dask_lda.core.arrays import Array
from dask_lda.sources.arrow import as_labels, rows_where
from dask_lda.sources.base import Request
from dask_lda.sources.frames import FrameToArrays, columns_by_name
from dask_lda.sources.location import Input
from dask_lda.sources.selection import Selection
from dask_lda.sources.tables.frames import NAME, frame_as_table
from dask_lda.sources.tables.opening import plan_reading
from dask_lda.sources.tables.picking import Picker, PieceRows, distinct_rows
from dask_lda.sources.tables.pieces import Scanned
from dask_lda.sources.tables.source import TableLayout


def _rows(partition: pd.DataFrame, selection: Selection) -> PieceRows:
    pieces = frame_as_table(partition, max(1, len(partition))).pieces
    return PieceRows(pieces[0] if pieces else Scanned(NAME, lambda *_: (), 0), selection)


def _distinct(names: list[str], partition: pd.DataFrame, picker: Picker) -> pa.Table:
    return distinct_rows(names, picker, _rows(partition, Selection()))


def _selects(selection: Selection, partition: pd.DataFrame, picker: Picker) -> bool:
    return picker.selects_any(_rows(partition, selection))


@dataclass(frozen=True, kw_only=True)
class ThroughArrow(FrameToArrays):
    """A side that is a name is a column, perhaps a joined one. The picker comes after the sides."""

    layout: TableLayout
    selection: Selection

    @property
    def width(self) -> int:
        return self.layout.width if self.layout.order is None else len(self.layout.order)

    def __call__(self, frame: pd.DataFrame, *arguments: Any) -> tuple[object, ...]:
        (*sides, picker), layout = arguments, self.layout
        series = self.sides_of(frame, [None if isinstance(side, str) else side for side in sides])
        names = [*dict.fromkeys([*layout.features, *filter(None, layout.sides)])]
        batches = [*picker.masked(_rows(frame, self.selection), names, 1)]
        if not any(mask.any() for _, mask in batches):
            return np.empty((0, self.width), self.dtype), *(np.empty(0) for _ in sides)
        batch = pa.concat_tables(rows_where(*each) for each in batches)
        mask = np.concatenate([mask for _, mask in batches])
        rows = layout.features_of(batch, layout.naming, range(len(batch)))
        rows = rows.copy("K") if len(layout.features) > 1 else rows  # out of a recycled buffer
        found = [None if values is None else values[mask] for values in series]
        return rows, *(
            as_labels(batch[name]) if name else each for name, each in zip(layout.sides, found, strict=True)
        )


def through_arrow(
    location: Input, request: Request, first_rows: pd.DataFrame
) -> tuple[FrameToArrays, tuple[str, ...] | None, Array]:
    """How to take the features, their names, and their rounding. The first rows show the types."""
    frame, called = location.location, columns_by_name(location.location)
    _, used, picker, layout, rounding, *_ = plan_reading(frame_as_table(first_rows), location, request)
    shared = delayed(picker, name=picker.name, traverse=False)

    def own(names: list[str]) -> list[Hashable]:
        return [called[name] for name in names if name in called]  # the index comes anyway

    def survey(function: Any) -> tuple[Any, ...]:
        partitions = frame[own(picker.own([*picker.types]))].to_delayed()
        return tuple(compute(*(delayed(function)(each, shared) for each in partitions)))

    selection = Selection.parse(location.filters).typed(picker.types)
    if location.newest:
        keys = pa.concat_tables(survey(partial(_distinct, [*location.newest])))
        selection = selection.with_newest(location.newest, keys)
    if location.filters and not any(survey(partial(_selects, selection))):
        raise selection.nothing_selected(NAME)
    convert = ThroughArrow(
        own(used), layout.dtype, True, extras=(shared,), layout=layout, selection=selection
    )
    return convert, layout.naming.feature_names, rounding
