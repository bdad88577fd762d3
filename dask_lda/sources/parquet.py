"""Parquet files and partitioned folders. A row group is a piece, and opening reads only the footers."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_lda.sources.base import MiB
from dask_lda.sources.location import Input
from dask_lda.sources.tables.parts import FilePiece, for_arrow, open_parts
from dask_lda.sources.tables.pieces import BATCH_BYTES, InputTable
from dask_lda.stores.files import StoredFile


@functools.lru_cache(maxsize=16)
def _footer(file: StoredFile) -> pq.FileMetaData:
    with file.decoding("Parquet"):
        return pq.read_metadata(file.open())


class RowGroup(FilePiece):
    n_rows: int

    def decode(self, columns: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        is_remote = self.stored.local_path is None
        with self.stored.decoding("Parquet"), for_arrow(self.stored) as stream:
            # Object storage wants few large requests; a disk lets a huge row group be read in part.
            reader = pq.ParquetFile(
                stream,
                metadata=_footer(self.stored),
                pre_buffer=is_remote,
                buffer_size=0 if is_remote or self.n_bytes < 8 * BATCH_BYTES else MiB // 4,
                page_checksum_verification=True,
            )
            yield from reader.iter_batches(batch_rows, self.place, columns, use_threads=False)

    def _chunks(self) -> Iterator[pq.ColumnChunkMetaData]:
        group = _footer(self.stored).row_group(self.place.start)
        return map(group.column, range(group.num_columns))

    def list_length(self, column: str) -> int | None:
        for chunk in self._chunks():
            if chunk.path_in_schema.startswith(f"{column}.list.") and chunk.is_stats_set:
                length, rest = divmod(chunk.num_values, self.n_rows)
                if not rest and chunk.statistics.null_count == 0:
                    return int(length)
        return super().list_length(column)

    def may_count_rows(self, columns: Sequence[str]) -> Sequence[str]:
        ruled_out = {
            chunk.path_in_schema
            for chunk in self._chunks()
            if (found := chunk.statistics) is not None
            and found.has_min_max
            and not (
                isinstance(found.min_raw, int | float) and found.max_raw - found.min_raw == self.n_rows - 1
            )
        }
        return [name for name in columns if name not in ruled_out]

    def bounds(self, column: str) -> tuple[Any, Any] | None:
        found = next((chunk.statistics for chunk in self._chunks() if chunk.path_in_schema == column), None)
        is_plain = found is not None and found.has_min_max and found.physical_type != "FIXED_LEN_BYTE_ARRAY"
        return (found.min, found.max) if found is not None and is_plain else None


def row_groups(file: StoredFile) -> tuple[pa.Schema, list[RowGroup]]:
    footer = _footer(file)
    groups = enumerate(map(footer.row_group, range(footer.num_row_groups)))
    return footer.schema.to_arrow_schema(), [
        RowGroup(file, range(number, number + 1), group.num_rows, group.total_byte_size)
        for number, group in groups
        if group.num_rows
    ]


def open_files(files: Sequence[StoredFile], location: Input) -> InputTable:
    table = open_parts(files, location, row_groups)
    table.facts["row_groups"] = len(table.pieces)
    return table
