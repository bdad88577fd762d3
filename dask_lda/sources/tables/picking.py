"""The selected rows of a table's pieces, with the columns that are joined to them."""

import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import dask.threaded
import numpy as np
import pyarrow as pa
from dask.base import get_scheduler
from dask.task_spec import DataNode, TaskRef

from dask_lda.compat import producing_task
from dask_lda.core.arrays import Array
from dask_lda.sources.arrow import rows_where
from dask_lda.sources.base import SharedTasks
from dask_lda.sources.joining import Join, Lookup, values_digest
from dask_lda.sources.location import Input
from dask_lda.sources.selection import Selection
from dask_lda.sources.tables.pieces import ColumnParser, InputTable, Piece
from dask_lda.stores.digest import digest

T = TypeVar("T")
ROW_BYTES = 256  # a guess, which only sets the size of a batch
MOST_TASKS = 512


@dataclass(frozen=True, repr=False)
class PieceRows:
    """Selected rows of a piece, which are numbered without the others. `stop` is None until they are counted.

    `offset` is the number of the piece's first in the whole table, once that is known. `picked` is a digest
    of which rows the selection took when they were counted: another filter may well take the same.
    """

    piece: Piece
    selection: Selection = Selection()
    offset: int | None = None
    start: int = 0
    stop: int | None = None
    picked: str | None = None

    @property
    def n_rows(self) -> int:
        """0 while the piece is uncounted."""
        return (self.stop or 0) - self.start


@dataclass(frozen=True, repr=False, eq=False)
class Picker:
    """Reads pieces. `types` has the columns that choose the rows, in the types that they are compared in."""

    parser: ColumnParser = ColumnParser()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    lookup: Lookup | None = None
    is_local: bool = True
    name: str = field(default_factory=lambda: f"picker-{uuid.uuid4().hex}")

    def __dask_tokenize__(self) -> str:
        return self.name

    def node(self, shared: SharedTasks) -> TaskRef:
        """Under one key, so that the joined table goes to each worker once."""
        shared[self.name] = DataNode(self.name, self)
        return TaskRef(self.name)

    def joined(self, columns: Sequence[str]) -> list[str]:
        return [name for name in self.lookup.rows.schema.names if name in columns] if self.lookup else []

    def own(self, columns: Sequence[str]) -> list[str]:
        """What must be read of a piece to give these columns."""
        joined = self.joined(columns)
        keys = self.lookup.on if self.lookup and joined else ()
        return [name for name in dict.fromkeys([*columns, *keys]) if name not in joined]

    def compared(self, batch: pa.Table, names: Sequence[str]) -> dict[str, pa.Array]:
        return {name: self.parser.values(batch[name], name, self.types[name]) for name in names}

    def masked(
        self, run: PieceRows, columns: Sequence[str], row_bytes: int
    ) -> Iterator[tuple[pa.Table, Array]]:
        """All the rows of a piece, and which of them are selected."""
        needed = [*columns, *run.selection.columns]
        for batch in run.piece.batches(self.own(needed), row_bytes):
            if self.lookup and (joined := self.joined(needed)):
                keys = {
                    name: self.parser.values(batch[name], name, kind) for name, kind in self.lookup.on.items()
                }
                rows = self.lookup.matched(keys)
                for name in joined:
                    batch = batch.append_column(name, rows[name])
            yield (
                batch.select(columns),
                run.selection.mask(self.compared(batch, run.selection.columns), len(batch)),
            )

    def batches(
        self, run: PieceRows, columns: Sequence[str], row_bytes: int
    ) -> Iterator[tuple[pa.Table, range]]:
        """The run's rows, and their numbers."""
        seen = 0
        for batch in itertools.starmap(rows_where, self.masked(run, columns, row_bytes)):
            rows = range(seen, seen + len(batch))
            wanted = range(max(rows.start, run.start), min(rows.stop, run.stop or rows.stop))
            if wanted:
                first = (run.offset or 0) + wanted.start
                yield batch.slice(wanted.start - seen, len(wanted)), range(first, first + len(wanted))
            seen = rows.stop
            if run.stop is not None and seen >= run.stop:
                return

    def selects_any(self, run: PieceRows) -> bool:
        return any(mask.any() for mask in _masks(self, run))

    def each(self, function: Callable[["Picker", PieceRows], T], runs: Sequence[PieceRows]) -> list[T]:
        """A pass over some narrow columns, on the current scheduler."""
        if len(runs) < 2:
            return _each(function, self, runs)
        graph: SharedTasks = {}
        step, name = 1 + len(runs) // MOST_TASKS, f"survey-{uuid.uuid4().hex}"
        keys = [(name, start) for start in range(0, len(runs), step)]
        for key in keys:
            some = DataNode(None, runs[key[1] : key[1] + step])
            graph[key] = producing_task(key, _each, function, self.node(graph), some)
        get = (None if self.is_local else get_scheduler()) or dask.threaded.get
        return [*itertools.chain.from_iterable(get(graph, keys))]

    def counted(self, runs: Sequence[PieceRows], only_selections: bool = False) -> list[PieceRows]:
        """Those that have rows."""
        unknown = [
            run for run in runs if run.stop is None and not (only_selections and run.selection.takes_all)
        ]
        found = {
            id(run): replace(
                run, selection=run.selection if picked else Selection(), stop=stop, picked=picked
            )
            for run, (stop, picked) in zip(unknown, self.each(_count, unknown), strict=True)
        }
        return [run for run in (found.get(id(run), run) for run in runs) if run.stop != 0]

    def mask_of(self, every_row: Sequence[PieceRows], runs: Sequence[PieceRows]) -> Array:
        """Which of all the rows are in these runs."""
        masks = dict(zip((id(run.piece) for run in runs), self.each(_mask, runs), strict=True))
        return np.concatenate([masks.get(id(run.piece), np.zeros(run.n_rows, bool)) for run in every_row])

    def matches(self, runs: Sequence[PieceRows], columns: Sequence[str]) -> list[str]:
        """For each run, a text that changes with what the joined table gives it: rows, and these columns."""
        names = self.joined(columns)
        unknown = [run for run in runs if names or (not run.picked and self.joined(run.selection.columns))]
        found = dict(zip(map(id, unknown), self.each(partial(_matches, names), unknown), strict=True))
        return [found.get(id(run), "") for run in runs]


def _each(function: Callable[[Picker, PieceRows], T], picker: Picker, runs: Sequence[PieceRows]) -> list[T]:
    return [function(picker, run) for run in runs]


def _masks(picker: Picker, run: PieceRows) -> Iterator[Array]:
    return (mask for _, mask in picker.masked(run, [], ROW_BYTES))


def _mask(picker: Picker, run: PieceRows) -> Array:
    return np.concatenate([np.zeros(0, bool), *_masks(picker, run)])


def _count(picker: Picker, run: PieceRows) -> tuple[int, str | None]:
    """With a digest of the selection, unless it takes every row."""
    found = [(int(mask.sum()), mask.all(), digest(mask)) for mask in _masks(picker, run)]
    return sum(n for n, *_ in found), None if all(is_all for _, is_all, _ in found) else digest(found)


def _matches(names: Sequence[str], picker: Picker, run: PieceRows) -> str:
    batches = picker.masked(run, names, ROW_BYTES)
    return digest([digest(mask, values_digest(rows_where(batch, mask))) for batch, mask in batches])


def distinct_rows(names: Sequence[str], picker: Picker, run: PieceRows) -> pa.Table:
    keys, schema = run.piece.keys, pa.schema([(name, picker.types[name]) for name in names])
    if keys.keys() >= {*names}:
        return pa.table({name: pa.repeat(keys[name], 1) for name in names}).cast(schema)
    batches = (pa.table(picker.compared(batch, names)) for batch, _ in picker.masked(run, names, ROW_BYTES))
    parts = [batch.cast(schema).group_by(names, use_threads=False).aggregate([]) for batch in batches]
    return pa.concat_tables([schema.empty_table(), *parts])


def open_picker(table: InputTable, location: Input, join: Join | None, used: Sequence[str]) -> Picker:
    """Of a joined table, only the columns that are `used` or that choose the rows are read."""
    types = {}
    for name in [*Selection.parse(location.filters).columns, *(location.newest or ())]:
        if join is not None and name in join.columns:
            types[name] = join.type_of(name)
        else:
            table.contents().find(name)
            types[name] = table.value_type(name)
    lookup = None if join is None else join.load([*used, *types])
    return Picker(table.parser([]), types, lookup, not table.is_stored)


def select_runs(table: InputTable, location: Input, picker: Picker) -> list[PieceRows]:
    """The pieces that hold selected rows. Their keys and bounds tell that, or else the filter's columns."""
    pieces, selection = table.pieces, Selection.parse(location.filters).typed(picker.types)
    if location.newest:
        pieces = [part for piece in pieces for part in piece.settled()]
        keys = picker.each(partial(distinct_rows, [*location.newest]), [*map(PieceRows, pieces)])
        selection = selection.with_newest(location.newest, pa.concat_tables(keys))
    runs = []
    for piece in pieces:
        if not (left := selection.narrowed(piece.keys, piece.bounds)).takes_none:
            runs.append(PieceRows(piece, left, stop=piece.n_rows if left.takes_all else None))
    if selection.takes_all or not all(piece.is_settled for piece in pieces):
        return runs
    if table.is_typed or location.newest:
        runs = picker.counted(runs, only_selections=True)
    elif not any(map(picker.selects_any, runs)):  # text is slow to read twice
        runs = []
    if not runs:
        raise selection.nothing_selected(table.name)
    return runs
