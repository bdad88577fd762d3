"""A file of arrays as a group. The module of each format has a function `opened`, which gives them."""

import functools
import importlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.core.row_selection import RowOptions
from dask_lda.errors import DamagedStoreError
from dask_lda.sources.formats import FORMATS
from dask_lda.sources.grids.arrays import Decoder
from dask_lda.sources.grids.box_reader import BoxReader, InFile, Read
from dask_lda.sources.grids.group import Group, Member, data_variables
from dask_lda.sources.grids.packing import Packing
from dask_lda.stores.files import StoredFile
from dask_lda.stores.folder import with_retries
from dask_lda.stores.regions import Region, whole

T = TypeVar("T")

BUFFER_BYTES = 2**16


class FileArray(NamedTuple):
    """An array in an open file.

    chunks : None if it is stored in one run
    beside : what else its values depend on, such as a header's version; None if that cannot be told
    is_written : tells whether every chunk was, in a format that does not insist on it
    """

    read: Read
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dims: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = {}
    chunks: tuple[int, ...] | None = None
    beside: object = ""
    is_written: Callable[[], bool] | None = None


class FileContents(NamedTuple):
    """The arrays by name, and the attributes of the groups. `only` names the array that the file is."""

    arrays: Mapping[str, FileArray]
    groups: Mapping[str, Mapping[str, Any]] = {}
    only: str | None = None


def path_or_stream(file: StoredFile) -> Any:
    return file.local_path or io.BufferedReader(file.open(), BUFFER_BYTES)


def _decoded(file: StoredFile, kind: str, read: Callable[[], T]) -> T:
    return with_retries(lambda: file.decoding(kind)(read)(), lambda: f"read {file}")


@contextmanager
def _opened(file: StoredFile, kind: str, name: str | None = None) -> Iterator[FileContents]:
    """Given a name, the file's other arrays need not be there."""
    module = importlib.import_module(f"dask_lda.sources.{FORMATS[kind].arrays}")
    with ExitStack() as stack:
        yield _decoded(file, kind, lambda: stack.enter_context(module.opened(file, name)))
    if file.local_path:  # each remote read was checked
        file.require_unchanged()


@contextmanager
def _reading(file: StoredFile, kind: str, name: str) -> Iterator[Read]:
    def read(region: Region) -> Array:
        values: Array = _decoded(file, kind, lambda: np.asanyarray(contents.arrays[name].read(region)))
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    with _opened(file, kind, name) as contents:
        yield read


class FileGroup(Group):
    def __init__(self, file: StoredFile, kind: str) -> None:
        super().__init__()
        self._file, self._format, self.kind, self.folder = file, kind, f"{kind} file", file.folder / file.key
        with _opened(file, kind) as contents:
            self._members = {name: self._member(name, array) for name, array in contents.arrays.items()}
        self._groups, self.only = contents.groups, self._members.get(contents.only or "")

    def _member(self, name: str, array: FileArray) -> Member:
        file, shape, attrs, parent = self._file, array.shape, dict(array.attrs), name[: name.rfind("/") + 1]
        dtype, chunks = array.dtype.newbyteorder("="), array.chunks or (1,) * len(shape)
        version = None if file.version is None or array.beside is None else file.identity(name, array.beside)
        reading = functools.partial(_reading, file, self._format, name)
        reader = functools.partial(BoxReader, reading, shape, dtype, chunks, version)
        may_lack_chunks = array.is_written is not None

        def open_for(role: str, options: RowOptions, decoders: Sequence[Decoder] | None) -> InFile:
            packing = Packing.of(attrs, dtype, f"{name!r} in {file}")
            if may_lack_chunks and options.absent_chunks != "fill":
                self._require_written(name)
            folder = file.folder / file.key / name
            return InFile(reader((packing,) if decoders is None else (*decoders,)), name, folders=(folder,))

        def read() -> Array:
            return reader().read(whole(shape)).values

        def sibling(other: str) -> Member | None:
            return self.find(parent + other) or self.find(other)

        described = name.removeprefix(parent), array.dims, shape, dtype, attrs, array.chunks or shape
        return Member(*described, open_for, read, sibling)

    def _require_written(self, name: str) -> None:
        with _opened(self._file, self._format, name) as contents:
            if (is_written := contents.arrays[name].is_written) and not is_written():
                raise DamagedStoreError(
                    f"parts of {name!r} in {self} were never written, as after an interrupted write. If they "
                    'really are all the fill value, pass absent_chunks="fill" (--absent-chunks fill).'
                )

    def _find(self, name: str) -> Member | None:
        return self._members.get(name.lstrip("/"))

    def names(self) -> list[str]:
        return [*self._members]

    def attrs_at(self, name: str) -> Mapping[str, Any]:
        return self._groups.get(name, {})

    def candidates(self) -> dict[str, Member]:
        return data_variables(self._members)

    def default_array(self, feature_dim: str | None) -> str | None:
        """Without named dimensions, the array that has more of them than any other."""
        if self.has("X") or self.candidates():
            return None
        most = max((len(array.shape) for array in self._members.values()), default=0)
        widest = [name for name, array in self._members.items() if len(array.shape) == most]
        return widest[0] if len(widest) == 1 else None
