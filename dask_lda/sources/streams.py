"""Tables, data sets and streams that other libraries hold, each by its way of giving Arrow batches."""

import copy
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import pyarrow as pa

from dask_lda.errors import InputError
from dask_lda.sources.arrays import is_frame, is_lazy_frame
from dask_lda.sources.feather import batches_in
from dask_lda.sources.location import Input, is_arrow_source
from dask_lda.sources.tables.frames import frame_as_table
from dask_lda.sources.tables.pieces import (
    BATCH_BYTES,
    InputTable,
    Piece,
    Scanned,
    coalesced,
    column_types,
    index_columns,
    open_arrow,
    ranges,
)
from dask_lda.stores.files import files_at
from dask_lda.stores.folder import open_folder

Scan: TypeAlias = Callable[[list[str], int], Iterable[pa.RecordBatch]]  # from columns and rows in a batch
STREAM_ROWS = 2**13
ONLY_ONCE = "A stream can be read only once. Make it anew for each call, or write it to a file."


def open_object(location: Input) -> InputTable:
    value = location.location
    libraries = {kind.__module__.lstrip("_").partition(".")[0] for kind in type(value).__mro__}
    if "deltalake" in libraries and hasattr(value, "table_uri"):
        from dask_lda.sources.delta import open_delta

        return open_delta(value, location)
    if "lance" in libraries and hasattr(value, "get_fragments"):
        from dask_lda.sources.lance import open_lance

        return open_lance(value, location)
    if is_frame(value):
        return frame_as_table(value.compute() if is_lazy_frame(value) else value)
    if "duckdb" in libraries:
        return _query(value.limit(0).to_arrow_table().schema, partial(_scan_duckdb, value))
    if hasattr(value, "collect_batches"):
        return _query(value.clear().collect().to_arrow().schema, partial(_scan_polars, value))
    if "datasets" in libraries:
        return _hugging_face(value)
    if hasattr(value, "get_fragments"):
        return _data_set(value)
    if hasattr(value, "__len__"):
        return open_arrow(value)
    if hasattr(value, "to_reader"):  # a scanner
        return _stream(value.to_reader())
    return _stream(pa.RecordBatchReader.from_stream(value)) if is_arrow_source(value) else open_arrow(value)


def _scan_duckdb(relation: Any, columns: list[str], n_rows: int) -> Iterable[pa.RecordBatch]:
    quoted = ('"{}"'.format(name.replace('"', '""')) for name in columns)
    reader: pa.RecordBatchReader = relation.project(", ".join(quoted)).to_arrow_reader(n_rows)
    yield from reader


def _scan_polars(frame: Any, columns: list[str], n_rows: int) -> Iterable[pa.RecordBatch]:
    return (part.to_arrow() for part in frame.select(columns).collect_batches(chunk_size=n_rows))


def _hugging_face(data: Any) -> InputTable:
    if isinstance(data, dict):
        raise InputError(f"the data set has the splits {[*data]}. Pass one of them.")
    if not hasattr(data, "__len__"):
        return _stream(data.with_format("arrow").iter(STREAM_ROWS))
    if data.format["type"] == "custom":
        raise InputError("the data set has a transform, which Arrow would pass by. Apply it with map().")

    tables = data.with_format("arrow")

    def scan(rows: range, columns: list[str], n_rows: int) -> Iterator[pa.Table]:
        return (tables[part.start : part.stop].select(columns) for part in ranges(rows, n_rows))

    name = "the data set"
    pieces = [Scanned(name, partial(scan, rows), len(rows)) for rows in ranges(range(len(data)))]
    return InputTable(name, column_types([data.data.schema], name), pieces)


def _scan_fragment(fragment: Any, schema: pa.Schema, options: Any, columns: list[str], n_rows: int) -> Any:
    in_this_thread = {"batch_readahead": 1, "use_threads": False, "fragment_scan_options": options}
    return fragment.to_batches(schema=schema, columns=columns, batch_size=n_rows, **in_this_thread)


def _unbuffered(data: Any) -> Any:
    """Options for Parquet on a disk, where buffering only costs a copy. They could not carry keys."""
    given = data.format.default_fragment_scan_options
    if not hasattr(given, "pre_buffer") or given.parquet_decryption_config or given.decryption_properties:
        return None
    options = copy.copy(given)
    options.pre_buffer = False
    return options


def _data_set(data: Any) -> InputTable:
    """Workers read its files, unless only this process can find them."""
    import pyarrow.dataset

    try:
        fragments = [*data.get_fragments()]
    except ValueError:  # it has a filter of its own
        return _query(
            data.schema, lambda columns, n_rows: data.to_batches(columns=columns, batch_size=n_rows)
        )
    name, pieces, keys = "the data set", [], dict[str, list[pa.DataType]]()
    paths = data.files if hasattr(data, "files") and data.filesystem.type_name == "local" else []
    options = _unbuffered(data) if paths else None
    for fragment in fragments:
        values = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        keys |= column_types([pa.schema(map(data.schema.field, values))], name)
        for part in fragment.split_by_row_group() if hasattr(fragment, "row_groups") else [fragment]:
            scan = partial(_scan_fragment, part, data.schema, options)
            pieces.append(piece := Scanned(name, scan, part.count_rows()))
            piece.keys = {key: pa.scalar(value, keys[key][0]) for key, value in values.items()}
    types = column_types([data.schema], name)
    table = InputTable(name, types, [piece for piece in pieces if piece.n_rows], index=[*keys])
    if not hasattr(data, "files"):
        return table
    return replace(table, folders=tuple(map(open_folder, paths)), is_stored=all(map(os.path.isabs, paths)))


def _first(batches: Iterable[pa.RecordBatch], name: str) -> tuple[pa.RecordBatch, Iterator[pa.RecordBatch]]:
    """The first batch that has rows, and all of them."""
    batches = filter(len, batches)
    if (first := next(batches, None)) is None:
        raise InputError(f"{name} has no rows. {ONLY_ONCE}")
    return first, itertools.chain([first], batches)


class Flow(Piece):
    """The rows of a stream or a running query, which come once. Only a copy can be read again."""

    n_rows, n_bytes, is_settled = None, BATCH_BYTES, False

    def __init__(self, name: str, batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> None:
        self.file, (self._head, self._unread) = name, _first(batches, name)
        self._columns, self._is_spent = columns, False

    def batches(self, columns: Sequence[str], row_bytes: int) -> Iterator[pa.Table]:
        """With at least the columns that it was started for."""
        if self._is_spent:
            raise InputError(f"{self.file} was read already. {ONLY_ONCE}")
        self._is_spent = True
        return coalesced(self._unread, self._columns)

    def first_rows(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield self._head.select(columns)

    @cached_property
    def _copy(self) -> Sequence[Piece]:
        """In a temporary file, which goes when its pieces do, and holds one dictionary for a column."""
        found = self._head.select(self._columns).schema
        types = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in found.types]
        schema = pa.schema(zip(found.names, types, strict=True))
        handle, path = tempfile.mkstemp(prefix="dask-lda-", suffix=".arrow")
        try:
            with open(handle, "wb") as stream, pa.ipc.new_file(stream, schema) as writer:
                for batch in self.batches(schema.names, 1):
                    writer.write(batch.select(schema.names).cast(schema))
            (file,) = files_at(open_folder(path))
        except BaseException:
            os.remove(path)
            raise
        weakref.finalize(file, os.remove, path)
        return batches_in(file)[1]

    def settled(self) -> Sequence[Piece]:
        return self._copy


@dataclass(repr=False, kw_only=True)
class Query(InputTable):
    """It runs once it is known which columns are needed."""

    scan: Scan

    def reading(self, columns: Sequence[str]) -> InputTable:
        return replace(self, pieces=[Flow(self.name, self.scan([*columns], STREAM_ROWS), columns)])


def spooled(reader: pa.RecordBatchReader) -> pa.Table:
    """The stream as a table that is mapped from a temporary file."""
    pieces = Flow("the stream", reader, reader.schema.names).settled()
    return pa.ipc.open_file(pa.memory_map(pieces[0].file)).read_all()


def _query(schema: pa.Schema, scan: Scan, name: str = "the query") -> InputTable:
    return Query(name, column_types([schema], name), [], index=index_columns(schema), scan=scan)


def _stream(batches: Iterable[pa.RecordBatch]) -> InputTable:
    first, batches = _first(batches, "the stream")
    return _query(first.schema, lambda *_: batches, "the stream")
