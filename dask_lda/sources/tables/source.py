"""A table as a source: its pieces, joined or cut into spans, and the columns that are kept."""

import bisect
import itertools
import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pyarrow as pa
from dask.task_spec import DataNode, Task, TaskRef

from dask_lda.core.arrays import Array
from dask_lda.core.recycling import recycled
from dask_lda.core.row_selection import RowOptions, select_rows
from dask_lda.core.rows import MessageNames, RowBlock
from dask_lda.errors import InputError
from dask_lda.sources.arrow import as_floats, as_labels, as_vectors
from dask_lda.sources.base import (
    MiB,
    Plan,
    Samples,
    SharedTasks,
    Sides,
    Source,
    Span,
    SpanSize,
    select_labels,
)
from dask_lda.sources.grids.arrays import InputArray, Part, in_dask
from dask_lda.sources.grids.span import as_weights
from dask_lda.sources.tables.picking import ROW_BYTES, Picker, PieceRows
from dask_lda.sources.tables.pieces import ColumnParser, HeldRows
from dask_lda.stores.digest import digest
from dask_lda.stores.regions import Region
from dask_lda.stores.variables import Variable

BATCH_MEMORY = 64 * MiB
COORDINATE_ROWS = 2**20
TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True, repr=False)
class TableLayout:
    """What all the spans of a table have in common.

    features : each feature column, with its length if it holds lists
    sides : the columns of the labels, weights and groups, where those are in the table
    order : the features to take, if not all as they stand
    """

    features: Mapping[str, int | None]
    sides: Sides[str | None]
    order: Array | None
    dtype: np.dtype[Any]
    parser: ColumnParser
    naming: MessageNames

    @property
    def width(self) -> int:
        return sum(width or 1 for width in self.features.values())

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def features_of(self, batch: pa.Table, naming: MessageNames, positions: range) -> Array:
        columns = batch.select(self.features).columns
        parts = [
            as_floats(self.parser.numbers(column, name, naming, positions))[None]
            if width is None
            else as_vectors(column, width, name, naming, positions).T
            for (name, width), column in zip(self.features.items(), columns, strict=True)
        ]
        if len(parts) == 1:
            rows = parts[0].astype(self.dtype, copy=False).T
        elif 2 * len(parts) < self.width:  # mostly vectors, whose values lie row by row
            rows = np.concatenate(parts, out=recycled((len(batch), self.width), self.dtype).T).T
        else:  # columns that lay a power of two apart would evict each other from the cache
            padded = recycled((self.width, 16 * (-(-len(batch) // 16) | 1)), self.dtype)
            rows = np.concatenate(parts, out=padded[:, : len(batch)]).T
        return rows if self.order is None else rows[:, self.order]


@dataclass(frozen=True, repr=False)
class TableSpan(Span):
    """`labels`, `weights` and `groups` are those that were given apart from the table."""

    layout: TableLayout
    picker: Picker
    options: RowOptions
    reads_features: bool
    runs: Sequence[PieceRows]
    labels: Part | None
    weights: Part | None
    groups: Part | None

    def __iter__(self) -> Iterator[RowBlock]:
        layout = self.layout
        features = layout.features if self.reads_features else {}
        columns = list(dict.fromkeys([*features, *filter(None, layout.sides)]))
        for run in self.runs:
            part = " of ".join(filter(None, [layout.naming.part, run.piece.name * (run.offset is None)]))
            naming = replace(layout.naming, part=part)
            for batch, positions in self.picker.batches(run, columns, layout.row_bytes):
                rows = layout.features_of(batch, naming, positions) if features else None
                labels, weights, groups = self._sides(batch, naming, positions)
                block = RowBlock(rows, positions, labels, as_weights(weights), groups, naming)
                yield (select_rows if features else select_labels)(block, self.options)

    def _sides(self, batch: pa.Table, naming: MessageNames, positions: range) -> Iterator[Array | None]:
        parser = self.layout.parser
        converters = (parser.labels, parser.numbers, parser.labels)
        parts = (self.labels, self.weights, self.groups)
        for name, part, convert in zip(self.layout.sides, parts, converters, strict=True):
            if part is not None:
                yield part.values[positions.start - part.region[0].start :][: len(positions)]
            else:
                yield None if name is None else as_labels(convert(batch[name], name, naming, positions))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TableSource(Source):
    """A table, with the labels, weights and groups that were given apart from it in `sides`.

    runs : the selected rows of each piece
    edges : the first row of each run, and the end, once they are counted
    """

    runs: Sequence[PieceRows]
    picker: Picker
    layout: TableLayout
    sides: Sides[InputArray | None]
    kept: pa.Schema
    edges: Sequence[int] = ()
    _matched: dict[object, dict[int, str]] = field(default_factory=dict)  # each costs a pass over the keys

    def numbered(self) -> "TableSource":
        if self.edges:
            return self
        settled = [replace(run, piece=part) for run in self.runs for part in run.piece.settled()]
        if not (runs := self.picker.counted(settled)):
            selection, name = settled[0].selection, self.runs[0].piece.file
            raise (
                InputError(f"{name} has no rows.")
                if selection.takes_all
                else selection.nothing_selected(name)
            )
        edges = [0, *itertools.accumulate(run.n_rows for run in runs)]
        counted, kept = replace(self, runs=runs, edges=edges, n_rows=edges[-1]), (*self.kept.names,)
        samples = Samples(coordinates=counted._kept_variables, kept=kept, identity=counted._kept_identity)
        return replace(counted, samples=samples)

    def repeatable(self) -> "TableSource":
        return self if self.runs[0].piece.is_settled else self.numbered()

    def flowing(self) -> Iterator[Span] | None:
        return None if self.runs[0].piece.is_settled else self._batches(self.runs[0])

    def _batches(self, run: PieceRows) -> Iterator[Span]:
        first, has_selected = 0, False
        for batch in run.piece.batches([], self.layout.row_bytes):
            piece = HeldRows(f"{run.piece.file} from row {first:,}", batch)
            rows = replace(run, piece=piece, offset=None if self.picker.types else first)
            yield TableSpan(
                self.layout, self.picker, self.options, self.reads_features, [rows], None, None, None
            )
            first += len(batch)
            has_selected = has_selected or self.picker.selects_any(rows)
        if not has_selected:
            raise run.selection.nothing_selected(run.piece.file)

    def _matches(self, columns: Sequence[str]) -> dict[int, str]:
        """For each piece by its id, a digest of what it takes from the joined table."""
        if (key := (bool(self.edges), *self.picker.joined(columns))) not in self._matched:
            digests = self.picker.matches(self.runs, columns)
            self._matched[key] = {id(run.piece): each for run, each in zip(self.runs, digests, strict=True)}
        return self._matched[key]

    def _kept_identity(self) -> str:
        """The table's own columns are covered by the identities of its spans."""
        names = self.picker.joined(self.kept.names)
        return digest([*self._matches(names).values()]) if names else ""

    def _picker_node(self, shared: SharedTasks) -> DataNode | TaskRef:
        is_shared = self.picker.lookup is not None and not self.is_local
        return self.picker.node(shared) if is_shared else DataNode(None, self.picker)

    def plan(self, size: SpanSize) -> Plan:
        spans = self._spans(size)
        sizes = [sum(run.n_rows for run in runs) if self.edges else math.nan for runs in spans]
        regions = [(slice(*pair),) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        name = f"table-layout-{uuid.uuid4().hex}"
        shared: SharedTasks = {} if self.is_local else {name: DataNode(name, self.layout)}
        layout = DataNode(None, self.layout) if self.is_local else TaskRef(name)
        sides = [[None] * len(spans) if side is None else side.nodes(regions, shared) for side in self.sides]
        common = (layout, self._picker_node(shared), self.options, self.reads_features)
        nodes = [
            Task(None, TableSpan, *common, DataNode(None, runs), *parts)
            for runs, *parts in zip(spans, *sides, strict=True)
        ]
        identities = partial(self._identities, spans, regions)
        keys = [{key: value.as_py() for key, value in runs[0].piece.keys.items()} for runs in spans]
        pieces = [runs[-1].piece.identity() for runs in spans]
        return Plan(
            nodes, (tuple(sizes),), BATCH_MEMORY, shared, in_dask(self.sides), identities, keys, pieces
        )

    def _spans(self, size: SpanSize) -> list[list[PieceRows]]:
        """Spans that are to be reused stay within a file, so that a new file moves none of them."""
        runs = self._runs(0, self.edges[-1]) if self.edges else self.runs
        spans = []
        for _, of_file in itertools.groupby(runs, lambda run: size.threads or run.piece.file):
            group = list(of_file)
            rows = sum(run.n_rows for run in group) / len(group) if self.edges else 0
            step = size.units(len(group), rows * self.layout.row_bytes or group[0].piece.n_bytes, rows)
            spans += [group[start : start + step] for start in range(0, len(group), step)]
        if self.layout.sides.labels is not None or self.sides.labels is not None:
            return spans
        return [part for runs in spans for part in self._within(runs, int(max(1, size.most_rows)))]

    def _within(self, runs: list[PieceRows], most_rows: int) -> list[list[PieceRows]]:
        """Cut a span whose results would be too large, though its pieces are then decoded again."""
        first = runs[0].offset or 0
        stop = first + sum(run.n_rows for run in runs)
        return [self._runs(start, min(start + most_rows, stop)) for start in range(first, stop, most_rows)]

    def _runs(self, start: int, stop: int) -> list[PieceRows]:
        edges = self.edges
        return [
            replace(
                self.runs[i],
                offset=edges[i],
                start=max(0, start - edges[i]),
                stop=min(stop, edges[i + 1]) - edges[i],
            )
            for i in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        ]

    def _identities(
        self, spans: Sequence[Sequence[PieceRows]], regions: Sequence[Region]
    ) -> list[str] | None:
        layout = self.layout
        settings = (repr(self.options), repr(layout.parser), layout.dtype.str, layout.sides)
        common = digest(settings, list(layout.features.items()), layout.order, self.rounding)
        pieces = {id(run.piece): run.piece.identity() for run in self.runs}
        if None in pieces.values():
            return None
        matches = self._matches([*layout.features, *filter(None, layout.sides)])

        def identity(run: PieceRows) -> tuple[object, ...]:
            rows = (run.picked or repr(run.selection), run.start, run.stop)
            return pieces[id(run.piece)], matches[id(run.piece)], *rows

        parts: list[Any] = [[[*map(identity, runs)] for runs in spans]]
        parts += [side.identities(regions) for side in self.sides if side is not None]
        if None in parts:
            return None
        if len(parts) > 1:  # else the rows give the same wherever they lie in the table
            parts.append([(region[0].start, [side is None for side in self.sides]) for region in regions])
        return [digest(common, *span) for span in zip(*parts, strict=True)]

    def kept_nodes(self, sizes: Sequence[int], shared: SharedTasks) -> list[Task]:
        """For consecutive runs of rows of these sizes, tasks that give the kept columns as an Arrow table."""
        edges, picker = itertools.pairwise([0, *itertools.accumulate(sizes)]), self._picker_node(shared)
        return [Task(None, read_kept, picker, DataNode(None, self._runs(*pair)), self.kept) for pair in edges]

    def _kept_variables(self) -> dict[str, Variable]:
        """The kept columns as arrays that zarr can hold. One task reads all of them for some rows."""
        if not len(self.kept):
            return {}
        spans = self._spans(SpanSize(BATCH_MEMORY, most_rows=COORDINATE_ROWS))
        sizes = tuple(sum(run.n_rows for run in runs) for runs in spans)
        read = f"read-kept-{uuid.uuid4().hex}"
        shared: SharedTasks = {}
        keys = [(read, i) for i in range(len(spans))]
        for key, runs in zip(keys, spans, strict=True):
            shared[key] = Task(key, read_kept, self._picker_node(shared), DataNode(None, runs), self.kept)
        variables = {}
        for number, column in enumerate(self.kept):
            name, (dtype, attrs) = f"kept-{number}-{read}", _stored_form(column.type)
            graph = shared | {
                (name, i): Task((name, i), _stored_values, TaskRef(key), column.name, dtype)
                for i, key in enumerate(keys)
            }
            array = da.Array(graph, name, (sizes,), meta=np.empty(0, dtype))
            variables[column.name] = Variable(("sample",), array, attrs)
        return variables


def read_kept(picker: Picker, runs: Sequence[PieceRows], schema: pa.Schema) -> pa.Table:
    batches = (batch for run in runs for batch, _ in picker.batches(run, schema.names, ROW_BYTES))
    return pa.concat_tables(pa.table(batch).cast(schema) for batch in batches)


def _time_unit(kind: pa.DataType) -> str | None:
    return kind.unit if pa.types.is_timestamp(kind) else "s" if pa.types.is_date(kind) else None


def _stored_form(kind: pa.DataType) -> tuple[np.dtype[Any], dict[str, str]]:
    if unit := _time_unit(kind):
        attrs = {"units": f"{TIME_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
        return np.dtype(np.int64), attrs
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()), {}
    return np.dtype(object), {}


def _stored_values(table: pa.Table, name: str, dtype: np.dtype[Any]) -> Array:
    column = table[name]
    values: Array
    if unit := _time_unit(column.type):
        values = column.to_numpy().astype(f"M8[{unit}]").view(np.int64)
    elif dtype.kind == "O":
        values = np.array(["" if value is None else str(value) for value in column.to_pylist()], object)
    elif column.null_count and dtype.kind != "f":
        raise InputError(
            f"the kept column {name!r} has nulls, which a zarr array of {dtype} cannot hold. "
            "Write to Parquet or CSV instead."
        )
    else:
        values = column.to_numpy()
    return values
