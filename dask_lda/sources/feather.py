"""Arrow's own files: Feather, in pieces of some batches, and saved streams, each of which is one piece."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from dask_lda.sources.arrow import is_list
from dask_lda.sources.location import Input
from dask_lda.sources.tables.parts import FilePiece, for_arrow, open_parts
from dask_lda.sources.tables.pieces import BATCH_BYTES, InputTable, coalesced, ranges
from dask_lda.stores.files import StoredFile


class Batches(FilePiece):
    """The `place` is empty if the file is a stream."""

    def decode(self, columns: list[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        with self.stored.decoding("Arrow"), for_arrow(self.stored) as stream:
            open_reader = pa.ipc.open_file if self.place else pa.ipc.open_stream
            schema = open_reader(stream).schema
            fields = [number for number, name in enumerate(schema.names) if name in columns]
            # No fields would mean all, so rows are counted by a narrow one.
            narrow = min(range(len(schema)), key=lambda number: is_list(schema.types[number]))
            stream.seek(0)
            options = pa.ipc.IpcReadOptions(included_fields=fields or [narrow], use_threads=False)
            reader = open_reader(stream, options=options)
            batches = map(_valid, map(reader.get_batch, self.place) if self.place else reader)
            for batch in coalesced(batches, reader.schema.names):
                yield from (batch.slice(start, batch_rows) for start in range(0, len(batch), batch_rows))


def _valid(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate()
    return batch


def batches_in(file: StoredFile) -> tuple[pa.Schema, list[Batches]]:
    with file.decoding("Arrow"), for_arrow(file) as stream:
        if file.read(0, 6) != b"ARROW1":
            return pa.ipc.open_stream(stream).schema, [Batches(file, range(0), None, file.size)]
        reader = pa.ipc.open_file(stream)
    numbers = range(reader.num_record_batches)
    places = ranges(numbers, max(1, len(numbers) * BATCH_BYTES // file.size))
    return reader.schema, [Batches(file, place, None, file.size // len(places)) for place in places]


def open_files(files: Sequence[StoredFile], location: Input) -> InputTable:
    return open_parts(files, location, batches_in)
