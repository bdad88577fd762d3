"""Open any table, decide what each column is, and match it with labels given apart."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_lda.core.arrays import Array, rounding_of
from dask_lda.core.rows import MessageNames
from dask_lda.core.statistics import columns_named
from dask_lda.errors import InputError
from dask_lda.sources.arrays import is_lazy_frame, side_arrays
from dask_lda.sources.arrow import as_floats, as_labels, is_text
from dask_lda.sources.base import ROLES, Request, Sides, Source
from dask_lda.sources.features import (
    ID_NAME,
    FeatureChoice,
    choose_features,
    choosing_columns,
    labels_as_feature,
    leave_out,
    refuse_copied_labels,
    refuse_row_numbers,
)
from dask_lda.sources.formats import FORMATS
from dask_lda.sources.frames import index_of, require_same_order
from dask_lda.sources.grids.arrays import InDask, InMemory, InputArray, in_dask
from dask_lda.sources.grids.axes import align
from dask_lda.sources.grids.zarr_reader import InZarr
from dask_lda.sources.joining import open_join
from dask_lda.sources.location import Input, is_address, paths_in
from dask_lda.sources.streams import open_object
from dask_lda.sources.tables.listing import list_files
from dask_lda.sources.tables.picking import Picker, PieceRows, open_picker, select_runs
from dask_lda.sources.tables.pieces import InputTable, open_arrow
from dask_lda.sources.tables.source import TableLayout, TableSource, read_kept

FRACTIONS = (pa.float16(), pa.float32(), pa.float64())


def find_table(location: Input) -> InputTable | None:
    """The table at some paths or in an object. None if it is left to the readers of arrays."""
    if not paths_in(location.location):
        return open_object(location)
    if (found := list_files(location)) is None or (reader := FORMATS[found.kind].reader) is None:
        return None
    table: InputTable = importlib.import_module(f"dask_lda.sources.{reader}").open_files(
        found.files, location
    )
    facts = {"kind": f"{found.kind} table", **table.facts}
    return replace(table, facts=facts, folders=found.folders, is_stored=True)


def count_selected(table: InputTable, location: Input) -> int:
    picker = open_picker(table, location, open_join(location, table.key_types(location), table.keys), [])
    return sum(run.n_rows for run in picker.counted(select_runs(table, location, picker)))


class Reading(NamedTuple):
    """How a table is to be read. `table` can give at least the `columns`, which are those of its own."""

    table: InputTable
    columns: list[str]
    picker: Picker
    layout: TableLayout
    rounding: Array
    kept: pa.Schema
    by_default: bool


def plan_reading(table: InputTable, location: Input, request: Request, also: Sequence[str] = ()) -> Reading:
    join, fitted = open_join(location, table.key_types(location), table.keys), request.feature_names
    table = (
        replace(table, joined=join.columns, folders=(*table.folders, *join.table.folders)) if join else table
    )
    inside = Sides(*(_column_of(table, side) for side in request.sides))
    choice = choose_features(table.contents(), location, inside, _fitted_columns(table, fitted))
    names = _default_features(table, location, choice, inside) if choice.by_default else choice.names
    used = [*names, *choice.keep, *filter(None, inside)]
    picker = open_picker(table, location, join, used)
    columns = picker.own([*used, *picker.types, *also])
    table = table.reading(columns)
    joined = open_arrow(picker.lookup.rows) if picker.lookup else table
    owner = {name: joined if name in table.joined else table for name in used}

    types = table.feature_types([name for name in names if owner[name] is table])
    types |= joined.feature_types([name for name in names if name not in types])
    widths = {name: owner[name].width(name) for name in names}
    features, rounding, order = _features(table, widths, types, fitted)
    dtype = np.result_type(np.float32, *{dtype for found in types.values() for dtype in found})
    parser = table.parser([name for name in (inside.labels, inside.groups) if name and owner[name] is table])
    part, are_joined = "the selected rows" * bool(picker.types), inside.labels in table.joined
    naming = MessageNames(feature_names=features, part=part, are_labels_joined=are_joined)
    layout = TableLayout(widths, inside, order, dtype, parser, naming)
    kept = pa.schema([(name, owner[name].kept_type(name)) for name in choice.keep])
    if request.sides.labels is not None and choice.by_default:
        _refuse_row_numbers(table, [name for name, width in widths.items() if width is None])
    return Reading(table, columns, picker, layout, rounding, kept, choice.by_default)


def _default_features(
    table: InputTable, location: Input, choice: FeatureChoice, inside: Sides[str | None]
) -> list[str]:
    """One column of vectors stands alone, unless all that is beside it could be features too."""
    contents = table.contents()
    aside = {*contents.named(location.exclude), *contents.named(location.on), *choice.keep, *inside}
    choosers = [name for name in choosing_columns(contents, location) if name in contents.candidates()]
    vectors = [name for name in choice.names if table.holds_vectors(name)]
    if len(vectors) == 1 and (
        choosers or any(ID_NAME.search(name) or not table.holds_numbers(name) for name in choice.names)
    ):
        return vectors
    if unclear := [name for name in choosers if name not in aside and table.value_type(name) in FRACTIONS]:
        raise InputError(
            f"{unclear[0]!r} chooses the rows, and may or may not be a feature too. List the features "
            f"(features=, --features), or leave it out with {leave_out(unclear)}."
        )
    return choice.names


def open_table(table: InputTable, location: Input, request: Request, given: Sides[object]) -> Source:
    """`given` are the labels, weights and groups as the user passed them, with any index and name."""
    keys = [key for side in given for key in _index_keys(table, side)]
    table, _, picker, layout, rounding, kept, by_default = plan_reading(table, location, request, keys)
    inside = layout.sides
    outside = [side if name is None else None for side, name in zip(request.sides, inside, strict=True)]
    sides = side_arrays(outside, (), request.options)
    if apart := [side for side in sides if side is not None]:
        if picker.types and table.keys:  # they pair with all the rows, also those of files passed over
            whole = find_table(replace(location, filters=None, newest=None))
            table = replace(table, pieces=(whole or table).pieces)
        table = replace(table, pieces=[part for piece in table.pieces for part in piece.settled()])
    every_row = [PieceRows(piece, stop=piece.n_rows) for piece in table.pieces]
    runs = select_runs(table, location, picker)
    if apart:
        every_row = picker.counted(every_row)
        runs = runs if picker.types else every_row
        _match_sides(table, layout, sides, sum(run.n_rows for run in every_row), by_default)
        if picker.types:
            mask = picker.mask_of(every_row, runs)
            sides = Sides(*(side and _selected(side, mask) for side in sides))
    name = getattr(given.labels, "name", None) or "y"
    if inside.labels is None and layout.features.get(name, 0) is None and name not in table.joined:
        _refuse_labels_as_feature(table, name, request.sides.labels)
    for role, values in zip(ROLES, given, strict=True):
        _require_same_order(table, values, role)
    source = TableSource(
        runs=runs,
        picker=picker,
        layout=layout,
        sides=sides,
        kept=kept,
        dtype=layout.dtype,
        rounding=rounding,
        options=request.options,
        feature_names=layout.naming.feature_names,
        folders=(*table.folders, *(folder for side in apart for folder in side.folders)),
        is_lazy=table.is_stored or len(kept) > 0,  # only a lazy result carries its kept columns
        is_local=not table.is_stored and not in_dask(sides),
    )
    # A fit on the table's own labels need not know how many rows there are.
    is_a_fit = inside.labels is not None and not apart and not request.options.every_row
    return source if is_a_fit and any(run.stop is None for run in runs) else source.numbered()


def _match_sides(
    table: InputTable, layout: TableLayout, sides: Sides[InputArray | None], n_rows: int, by_default: bool
) -> None:
    for side in filter(None, sides):
        if not side.shape:
            raise InputError(f"the {side.name} of a table must be a column, or one value for each row.")
        align(side, InMemory(np.broadcast_to(0, n_rows), table.name))
    scalars = [name for name, width in layout.features.items() if width is None]
    if by_default and scalars and isinstance(sides.labels, InMemory | InZarr):
        _refuse_copied_labels(table, scalars, sides.labels)


def _selected(side: InputArray, mask: Array) -> InputArray:
    if isinstance(side, InDask):
        return InMemory(side.values.compute()[mask], side.name)
    (read,) = side.nodes([(slice(0, len(mask)),)], {})
    return InMemory(read({}).values[mask], side.name)


def _column_of(table: InputTable, side: object) -> str | None:
    if not isinstance(side, str) or (not table.contents().has(side) and is_address(side)):
        return None
    if side == "y" and not table.has_header:
        return _last_column(table)
    table.contents().find(side)
    return side


def _last_column(table: InputTable) -> str:
    """The default for the labels of a table with no header, unless that looks like a measurement."""
    *_, name = table.contents().candidates()
    column = table.first_rows([name])[name]
    if not is_text(column.type):
        values = pc.unique(column).drop_null().to_numpy()
        are_codes = values.min(initial=0) >= 0 and values.max(initial=0) <= len(values)
        if len(values) > max(5, len(column) / 4) or (len(values) > 20 and not are_codes):
            raise InputError(
                f"{table.name} has no header, so its last column would be the labels, but that has "
                f"{len(values):,} values in {len(column):,} rows, like a measurement. Name the column of the "
                f"labels, from '1' to {name!r}, with y= (--labels)."
            )
    return name


def _fitted_columns(table: InputTable, fitted: Sequence[str] | None) -> list[str] | None:
    """The columns that hold a model's features, of which "vector[0]" lies in the list column "vector"."""
    columns = [name if name in table.types else re.sub(r"\[[0-9]+\]$", "", name) for name in fitted or ()]
    is_named = table.has_header or all(name in table.types for name in columns)
    return [*dict.fromkeys(columns)] if columns and is_named else None


def _features(
    table: InputTable,
    widths: dict[str, int | None],
    types: dict[str, list[np.dtype[Any]]],
    fitted: tuple[str, ...] | None,
) -> tuple[tuple[str, ...], Array, Array | None]:
    """Their names and rounding; and which to take, if that is needed for a model's order."""
    features = [
        (column if width is None else f"{column}[{number}]", max(map(rounding_of, types[column])))
        for column, width in widths.items()
        for number in range(width or 1)
    ]
    names, order = tuple(name for name, _ in features), None
    rounding = np.array([spacing for _, spacing in features])
    if fitted is not None and names != fitted:
        one_vector = len(widths) == 1 and None not in widths.values()
        if table.has_header and not one_vector:
            order = columns_named(fitted, names)
            rounding = rounding[order]
        names = fitted if len(fitted) == len(rounding) else names
    return names, rounding, order


def _refuse_row_numbers(table: InputTable, columns: Sequence[str]) -> None:
    if names := [*{*table.pieces[0].may_count_rows(columns), *filter(ID_NAME.search, columns)}]:
        rows = table.first_rows(names := sorted(names)).slice(0, 1000)
        refuse_row_numbers(names, np.stack([as_floats(rows[name]) for name in names], axis=1))


def _refuse_copied_labels(table: InputTable, columns: Sequence[str], labels: InputArray) -> None:
    if labels.dtype.kind in "biuf":
        rows = table.first_rows(columns)
        (read,) = labels.nodes([(slice(0, len(rows)),)], {})
        refuse_copied_labels(columns, [as_floats(rows[name]) for name in columns], read({}).values)


def _refuse_labels_as_feature(table: InputTable, name: str, labels: object) -> None:
    if isinstance(labels, np.ndarray | list):
        values = as_floats(table.first_rows([name])[name])
        if len(np.unique(values)) > 1 and np.array_equal(values, labels[: len(values)]):
            raise labels_as_feature(name)


def _index_keys(table: InputTable, side: pd.Series) -> list[str]:
    """What to compare the index of a series with: the column of its name, or else the table's own index."""
    if is_lazy_frame(side):
        return [side.index.name] if side.index.name in table.types else []
    if (index := index_of(side)) is None:
        return []
    keys = [name for name in index.names if name in table.types] or [*table.index[:1]]
    if not keys and not isinstance(index, pd.RangeIndex):
        keys = [*filter(ID_NAME.search, table.types)][:1]
    return keys


def _require_same_order(table: InputTable, side: pd.Series, role: str) -> None:
    keys = _index_keys(table, side)
    if (index := side.index.compute() if keys and is_lazy_frame(side) else index_of(side)) is None:
        return
    for key in keys:
        schema = pa.schema([(key, table.kept_type(key))])
        column = read_kept(Picker(), [*map(PieceRows, table.pieces)], schema)[key]
        ours = pd.Index(as_labels(column), name=key)
        theirs = index.get_level_values(key if key in index.names else 0)
        if is_text(column.type):  # as all of a CSV file is
            theirs = theirs.astype(str)
        require_same_order(ours, theirs, role)
    if not keys and index.is_unique and index.nlevels == 1:
        require_same_order(pd.RangeIndex(len(index)), index, role)
