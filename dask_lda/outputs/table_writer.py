"""Write results as one Parquet or CSV file, a few blocks at a time, or as a folder of Parquet parts."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import DTypeLike

from dask_lda import options
from dask_lda.errors import InputError
from dask_lda.outputs.contents import Contents, Writable
from dask_lda.outputs.formats import output_format, require_suited
from dask_lda.outputs.ownership import DigestedFile, OwnFile
from dask_lda.outputs.parquet import is_our_parquet, write_parquet, write_parts
from dask_lda.outputs.slabs import slabs_of
from dask_lda.sources.arrow import is_list, is_text, is_uuid, storage_type
from dask_lda.stores.files import StoredFile
from dask_lda.stores.folder import open_folder

# What a spreadsheet takes for the start of a formula. A plain number such as -1 is harmless.
FORMULA = r"^(\s*[=+\-@]|[\t\r\n])"
PLAIN_NUMBER = r"^[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?$"


def to_table(
    result: Writable,
    path: object,
    *,
    name: str | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
    vectors: bool = False,
    overwrite: bool = False,
    reuse: object = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write results as Parquet or CSV, whole or not at all, with one row for each sample.

    The columns are the coordinates and kept columns, and then `score_0`, `prediction`, `probability_a`, ...

    Parameters
    ----------
    result, name, dtype : as for `to_zarr`
    path : a path or URL that is new or an earlier output. It ends in .parquet or .csv; or in /, for a
        folder of Parquet parts that the workers write, and that goes on where a killed write stopped.
    vectors : in Parquet, one column of fixed-size lists for each result that has several values in a row
    overwrite : replace an earlier output, once the new one is whole
    reuse : another folder of parts, from which those that would come out the same are copied
    storage_options : for fsspec, such as an endpoint or credentials
    """
    options.check({"vectors": vectors})
    if (kind := output_format(path)) not in ("csv", "parquet", "parts"):
        raise InputError("the name of a table output must end in .parquet or .csv, or in / for a folder.")
    require_suited(kind, {"vectors": vectors, "reuse": reuse})
    place, contents = open_folder(path, storage_options), Contents.of(result, name, dtype)
    if kind == "parts":
        previous = None if reuse is None else open_folder(reuse, storage_options)
        write_parts(contents, place, vectors, overwrite, previous)
        return
    file = (DigestedFile if kind == "csv" else ParquetFile)(place, overwrite)
    file.require_free(contents.input_folders())
    scheduler = contents.scheduler()
    with contents.timed():
        slabs = slabs_of(contents, vectors)
        parquet = partial(write_parquet, about=slabs.about, measures=slabs.measures)
        with closing(scheduler.stream(slabs.tasks, slabs.lazy, "writing", slabs.n_bytes)) as tables:
            file.publish(lambda stream: (_write_csv if kind == "csv" else parquet)(stream, tables))


class ParquetFile(OwnFile):
    _what = "a table"

    def _is_ours(self, file: StoredFile) -> bool:
        return is_our_parquet(file)


def _write_csv(stream: BinaryIO, tables: Iterable[pa.Table]) -> None:
    tables = map(_for_csv, tables)
    first = next(tables)
    with pa.csv.CSVWriter(stream, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _spreadsheet_safe(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    texts = texts.cast(pa.string())
    risky = pc.and_not(
        pc.match_substring_regex(texts, FORMULA), pc.match_substring_regex(texts, PLAIN_NUMBER)
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)


def _for_csv(table: pa.Table) -> pa.Table:
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_uuid(column.type):
            column = pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        kind = storage_type(column.type)
        if is_list(kind) or pa.types.is_nested(kind):
            raise InputError(
                f"column {name!r} has type {kind}, which CSV cannot hold. Write Parquet instead."
            )
        columns.append(_spreadsheet_safe(column) if is_text(kind) or pa.types.is_binary(kind) else column)
    return pa.table(columns, _spreadsheet_safe(pa.array(table.column_names)).to_pylist())
