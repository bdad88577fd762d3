"""A table in many files with typed columns, whose folders may name their partition keys."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias
from urllib.parse import unquote

import pyarrow as pa

from dask_lda.errors import InputError
from dask_lda.sources.arrow import is_text
from dask_lda.sources.location import Input
from dask_lda.sources.selection import Selection
from dask_lda.sources.tables.pieces import InputTable, Piece, batch_rows, column_types, index_columns
from dask_lda.stores.files import FileReader, StoredFile
from dask_lda.stores.folder import with_retries

Keys: TypeAlias = Mapping[str, pa.Scalar]
Describe: TypeAlias = Callable[[StoredFile], tuple[pa.Schema, Sequence["FilePiece"]]]

FOOTERS_IN_FLIGHT = 16
NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def for_arrow(file: StoredFile) -> pa.NativeFile | FileReader:
    return file.open() if file.local_path is None else pa.OSFile(file.local_path)


def retried(start: Callable[[], Iterator[pa.RecordBatch]], what: str) -> Iterator[pa.RecordBatch]:
    """The batches that `start` gives. After a failed read it starts again, and passes over those given."""
    batches, n_given = None, 0

    def advance() -> pa.RecordBatch | None:
        nonlocal batches
        running, batches = batches or itertools.islice(start(), n_given, None), None
        batch, batches = next(running, None), running
        return batch

    while (batch := with_retries(advance, lambda: what)) is not None:
        n_given += 1
        yield batch


@dataclass(repr=False)
class FilePiece(Piece):
    """`place` tells it from the other pieces of its file."""

    stored: StoredFile
    place: range
    n_rows: int | None
    n_bytes: int

    def __post_init__(self) -> None:
        self.file = str(self.stored)

    @abstractmethod
    def decode(self, columns: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Those of the columns that the file has."""

    def batches(self, columns: Sequence[str], row_bytes: int) -> Iterator[pa.RecordBatch]:
        own = [name for name in columns if name not in self.keys]
        for batch in retried(lambda: self.decode(own, batch_rows(row_bytes)), f"read {self.file}"):
            if self.stored.local_path is not None:  # Arrow read it, past the checks of `stored`
                self.stored.require_unchanged()
            if absent := {*own} - {*batch.schema.names}:
                raise InputError(f"{self.file} has no column {min(absent)!r}, though other files have.")
            for name in self.keys.keys() & columns:
                batch = batch.append_column(name, pa.repeat(self.keys[name], len(batch)))
            yield batch

    def identity(self) -> str | None:
        keys = {name: repr(key) for name, key in self.keys.items()}
        return None if self.stored.version is None else self.stored.identity(self.place, keys)


def _keys_in_paths(files: Sequence[StoredFile]) -> list[Keys]:
    """Folders named key=value. A key is an integer only if every value would be written back the same."""
    texts = []
    for file in files:
        above = str(file.folder).split("/")[: None if file.key else -1]
        folders = [*itertools.takewhile(lambda name: "=" in name, reversed(above)), *file.key.split("/")[:-1]]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        texts.append({unquote(name): None if value == NULL_KEY else unquote(value) for name, value in pairs})
    typed: dict[tuple[str, str | None], pa.Scalar] = {}
    for name in {name for keys in texts for name in keys}:
        values = {value for keys in texts if (value := keys.get(name)) is not None}
        kind = pa.bool_() if {*map(str.lower, values)} <= {"true", "false"} else pa.string()
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values):
            kind = pa.int64()
        typed |= {(name, value): pa.scalar(value, pa.string()).cast(kind) for value in (*values, None)}
    return [{name: typed[name, value] for name, value in keys.items()} for keys in texts]


def _as_compared(keys: pa.Array) -> pa.Array:
    """Text such as 09 or 2027-01-09 is compared as what it stands for."""
    for kind in (pa.int64(), pa.float64(), pa.date32()) if is_text(keys.type) else ():
        with suppress(pa.ArrowInvalid):
            if len((values := keys.cast(kind)).unique()) == len(keys.unique()):  # 1.1 is not 1.10
                return values
    return keys


def _may_be_selected(keys: pa.Table, location: Input, n_files: int, place: str) -> Sequence[bool]:
    types, newest = dict(zip(keys.schema.names, keys.schema.types, strict=True)), location.newest or {}
    if not types.keys() >= newest.keys():  # then any file may hold the newest rows
        return [True] * n_files
    selection = Selection.parse(location.filters).typed(types)
    selection = selection.with_newest(newest, keys.select([*newest])) if newest else selection
    if not (mask := selection.mask(keys, n_files)).any():
        raise selection.nothing_selected(place)
    return [*mask]


def open_parts(
    files: Sequence[StoredFile], location: Input, describe: Describe, keys: Sequence[Keys] | None = None
) -> InputTable:
    """Only the files that their `keys` do not rule out are opened. By default those are in their paths."""
    folder, others = files[0].folder, len({str(file.folder) for file in files}) - 1
    name = f"{folder}{f' and {others:,} more' * (others > 0)}"
    keys = _keys_in_paths(files) if keys is None else keys
    common = [key for key in keys[0] if all(key in each for each in keys)]
    columns = {key: _as_compared(pa.array([each[key] for each in keys], keys[0][key].type)) for key in common}
    chosen = _may_be_selected(pa.table(columns), location, len(files), name)
    files, keys = [*itertools.compress(files, chosen)], [*itertools.compress(keys, chosen)]
    schemas: list[pa.Schema] = []
    pieces: list[FilePiece] = []
    with ThreadPoolExecutor(FOOTERS_IN_FLIGHT) as pool:
        for (schema, parts), of_file in zip(
            (pool.map if folder.is_remote else map)(describe, files), keys, strict=True
        ):
            for part in parts:
                part.keys = {key: value for key, value in of_file.items() if key not in schema.names}
            pieces += parts
            if parts and schema not in schemas:  # writers guess the types of an empty file
                schemas.append(schema)
    if not pieces:
        raise InputError(f"{name} has no rows{'' if all(chosen) else ' in the selected partitions'}.")
    types = {key: value.type for piece in pieces for key, value in piece.keys.items()}
    return InputTable(
        name,
        column_types(schemas, name) | {key: [kind] for key, kind in types.items()},
        pieces,
        {"files": len(files), "partition_keys": [*types]},
        [column for schema in schemas for column in index_columns(schema)],
        {key: columns[key].type if key in columns else kind for key, kind in types.items()},
    )
