"""What every table format gives: typed columns, in pieces that can be read alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_lda.core.rows import MessageNames
from dask_lda.errors import InputError
from dask_lda.sources.arrow import (
    Values,
    feature_dtype,
    is_list,
    is_uuid,
    one_array,
    plain_type,
    storage_type,
)
from dask_lda.sources.base import MiB
from dask_lda.sources.features import Contents, require_numbers
from dask_lda.sources.location import Input
from dask_lda.stores.folder import Folder

T = TypeVar("T")

BATCH_BYTES = 16 * MiB
PIECE_ROWS = 2**16  # where a library can read any rows


def batch_rows(row_bytes: int) -> int:
    return max(1024, BATCH_BYTES // row_bytes)


class Piece(ABC):
    """Rows that can be read alone, such as a row group. `n_rows` is None if only reading them tells."""

    file: str
    n_rows: int | None
    n_bytes: int
    keys: Mapping[str, pa.Scalar] = MappingProxyType({})  # of its partition
    is_settled = True  # whether it can be read again, with its rows in the same order

    @abstractmethod
    def batches(self, columns: Sequence[str], row_bytes: int) -> Iterator[pa.Table]:
        """The columns as Arrow tables or record batches, a few megabytes at a time.

        `row_bytes` is the size of a decoded row. It is an error if the file is no longer the one opened.
        """

    def identity(self) -> str | None:
        """A text that changes whenever these rows may have, and that does not depend on other files."""
        return None

    @property
    def name(self) -> str:
        return self.file

    def settled(self) -> Sequence["Piece"]:
        return [self]

    def first_rows(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Batches for a glance, which uses nothing up."""
        return filter(len, self.batches(columns, BATCH_BYTES))

    def list_length(self, column: str) -> int | None:
        """The commonest among the first rows that have values."""
        lengths = (pc.list_value_length(one_array(batch[column])) for batch in self.first_rows([column]))
        modes = (pc.mode(each.filter(pc.greater(each, 0))) for each in lengths)
        return next((int(mode[0]["mode"]) for mode in modes if len(mode)), None)

    def bounds(self, column: str) -> tuple[Any, Any] | None:
        """The least and the greatest value, if they are known without a read."""
        return None

    def may_count_rows(self, columns: Sequence[str]) -> Sequence[str]:
        """Those of the columns that, for all that is known without a read, go up by one in each row."""
        return columns


@dataclass(repr=False)
class HeldRows(Piece):
    """Rows in memory."""

    file: str
    rows: pa.Table
    version: str | None = None

    def __post_init__(self) -> None:
        self.n_rows, self.n_bytes = len(self.rows), self.rows.nbytes

    def batches(self, columns: Sequence[str], row_bytes: int) -> Iterator[pa.Table]:
        yield self.rows.select(columns)

    def identity(self) -> str | None:
        return self.version


@dataclass(repr=False)
class Scanned(Piece):
    """Rows that another library reads. `scan` takes the columns, and the number of rows in a batch."""

    file: str
    scan: Callable[[list[str], int], Iterable[pa.Table]]
    n_rows: int
    version: str | None = None
    n_bytes: int = BATCH_BYTES

    def batches(self, columns: Sequence[str], row_bytes: int) -> Iterator[pa.Table]:
        return iter(self.scan([*columns], batch_rows(row_bytes)))

    def identity(self) -> str | None:
        return self.version


@dataclass(frozen=True)
class ColumnParser:
    """How a column becomes numbers or labels. These columns have types; see `CellParser` for text."""

    def numbers(self, column: Values, name: str, naming: MessageNames, positions: range) -> Values:
        return column

    def labels(self, column: Values, name: str, naming: MessageNames, positions: range) -> Values:
        return column

    def values(self, column: Values, name: str, kind: pa.DataType) -> Values:
        """Ready to be cast to `kind`, in which it is compared with a filter's values or with other keys."""
        return one_array(column)


@dataclass(repr=False)
class InputTable:
    """`types` has, for each column, the types that it has in the files.

    The `index`, the partition `keys` and the `joined` columns are features only if asked for. The keys come
    with the types in which they are compared.
    """

    name: str
    types: Mapping[str, Sequence[pa.DataType]]
    pieces: Sequence[Piece]
    facts: dict[str, object] = field(default_factory=dict)  # how it is stored, for people
    index: Sequence[str] = ()
    keys: Mapping[str, pa.DataType] = field(default_factory=dict)
    joined: Sequence[str] = ()
    has_header: bool = True
    is_typed: bool = True  # or else all its cells are text
    hint: str = ""  # what else may explain an absent column
    folders: tuple[Folder, ...] = ()
    is_stored: bool = False  # whether workers can read it

    def contents(self) -> Contents:
        columns, unasked = dict.fromkeys([*self.types, *self.joined]), {*self.index, *self.keys, *self.joined}
        return Contents.listed(columns, "column", self.name, unasked, self.hint)

    def reading(self, columns: Sequence[str]) -> "InputTable":
        """The table, ready to give at least these columns."""
        if not self.pieces:
            raise InputError(f"{self.name} has no rows.")
        return self

    def describe_columns(self) -> dict[str, str]:
        return {name: " or ".join(map(str, kinds)) for name, kinds in self.types.items()}

    def parser(self, labels: Sequence[str]) -> ColumnParser:
        """`labels` are the columns that are to be read as classes or groups."""
        return ColumnParser()

    def first_rows(self, columns: Sequence[str]) -> pa.Table:
        """Some first rows, with numbers as numbers."""
        if (
            rows := next((rows for piece in self.pieces for rows in piece.first_rows(columns)), None)
        ) is None:
            raise InputError(f"{self.name} has no rows.")
        return rows

    def kept_type(self, name: str) -> pa.DataType:
        try:
            schemas = [pa.schema([(name, kind)]) for kind in self.types[name]]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            kinds = " and ".join(map(str, self.types[name]))
            raise InputError(f"the files in {self.name} disagree on the type of {name!r}: {kinds}.") from None

    def value_type(self, name: str, keeps_zeros: bool = False) -> pa.DataType:
        """What the values stand for. Text such as 007 is a number, unless it `keeps_zeros`, as codes do."""
        return plain_type(self.keys[name] if name in self.keys and not keeps_zeros else self.kept_type(name))

    def key_types(self, location: Input) -> dict[str, pa.DataType | None]:
        """What `open_join` asks of a source."""
        keys = self.contents().named(location.on) if self.is_typed else []
        return {name: self.kept_type(name) if name in keys else None for name in self.types}

    def holds_numbers(self, name: str) -> bool:
        return all(map(feature_dtype, self.types[name]))

    def holds_vectors(self, name: str) -> bool:
        return is_list(self.types[name][0]) and self.holds_numbers(name)

    def feature_types(self, columns: Sequence[str]) -> dict[str, list[np.dtype[Any]]]:
        require_numbers(
            {name: kind for name in columns for kind in self.types[name] if feature_dtype(kind) is None}
        )
        return {name: [np.dtype(feature_dtype(kind)) for kind in self.types[name]] for name in columns}

    def width(self, name: str) -> int | None:
        """The length of a list column; None for any other."""
        if not is_list(self.types[name][0]):
            return None
        if len(sizes := {each.list_size for each in self.types[name] if hasattr(each, "list_size")}) > 1:
            raise InputError(
                f"the files in {self.name} have vectors of {' and of '.join(map(str, sorted(sizes)))} values "
                f"in {name!r}. All must have the same number."
            )
        if sizes:
            return int(sizes.pop())
        for piece in self.pieces:
            if width := piece.list_length(name):
                return width
        raise InputError(f"column {name!r} of {self.name} holds no values.")


def open_arrow(value: object) -> InputTable:
    try:
        rows = pa.table(value)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"a {type(value).__name__} is not a table: {error}") from None
    name, index = "the table", index_columns(rows.schema)
    if not len(rows):
        raise InputError(f"{name} has no rows.")
    # Pieces, so that threads can share the rows.
    step = max(1024, len(rows) * BATCH_BYTES // max(1, rows.nbytes))
    pieces = [HeldRows(name, rows.slice(start, step)) for start in range(0, len(rows), step)]
    return InputTable(name, column_types([rows.schema], name), pieces, index=index)


def ranges(numbers: range, size: int = PIECE_ROWS) -> list[range]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def at_least(least: float, items: Iterable[T], size: Callable[[T], float]) -> Iterator[list[T]]:
    """Runs of the items, of which each but the last has this size."""
    run, total = [], 0.0
    for item in items:
        run.append(item)
        if (total := total + size(item)) >= least:
            yield run
            run, total = [], 0
    if run:
        yield run


def coalesced(batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> Iterator[pa.Table]:
    """Each batch costs some milliseconds, whatever its rows, so small ones are copied into one.

    A large one keeps its other columns, whose memory could not be freed anyway.
    """
    for run in at_least(BATCH_BYTES / 3, batches, lambda batch: batch.nbytes + 4096 * batch.num_columns):
        tables = [pa.table(batch.select(columns) if run[1:] else batch) for batch in run]
        joined = pa.concat_tables(tables, promote_options="permissive")
        yield joined.combine_chunks() if run[1:] else joined


def column_types(schemas: Sequence[pa.Schema], place: str) -> dict[str, list[pa.DataType]]:
    types: dict[str, list[pa.DataType]] = {}
    for schema in schemas:
        require_distinct(schema.names, place)
        for column in schema:
            kind = column.type if is_uuid(column.type) else storage_type(column.type)
            kinds = types.setdefault(column.name, [])
            kinds += [kind] * (kind not in kinds)
    return types


def index_columns(schema: pa.Schema) -> list[str]:
    """Where pandas stored a frame's index."""
    return [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if name in schema.names]


def require_distinct(names: Sequence[str], place: str) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{place} names two columns {twice!r}. Rename one.")
