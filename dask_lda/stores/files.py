"""Files as they stood when they were listed, read in ranges."""

import functools
import io
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dask_lda.errors import DamagedStoreError, DaskLDAError
from dask_lda.stores.digest import digest
from dask_lda.stores.folder import Bytes, Folder, LocalFolder, Version
from dask_lda.stores.versions import Snapshot


def files_at(folder: Folder) -> list["StoredFile"]:
    """The file at a path, or all the files below it, with part-2 before part-10."""
    listing = Snapshot.of(folder, may_be_file=True).listing
    return [StoredFile.of(folder, key, listing[key]) for key in sorted(listing, key=natural_order)]


def natural_order(key: str) -> list[int | str]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", key))]


@dataclass(frozen=True, repr=False)
class StoredFile:
    """`version` is None if the store tells none. Reading raises if the file is no longer that version."""

    folder: Folder = field(compare=False)
    key: str
    size: int
    version: Version | None
    _token: str = field(default_factory=lambda: uuid.uuid4().hex)  # equal only to its copies on workers

    @classmethod
    def of(cls, folder: Folder, key: str, version: Version) -> "StoredFile":
        if version.size is not None:
            return cls(folder, key, version.size, version if version.stamp else None)
        data = folder.get(key)  # a web server need not give a length
        return cls(folder, key, 0 if data is None else len(data), None)

    def __repr__(self) -> str:
        return f"{self.folder}/{self.key}" if self.key else str(self.folder)

    @property
    def local_path(self) -> str | None:
        return (self.folder / self.key).path if isinstance(self.folder, LocalFolder) else None

    @property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.folder, {self.key: self.version or Version()})

    def identity(self, *details: object) -> str:
        return digest(repr(self), self.version, *details)

    def read(self, start: int, stop: int) -> bytes:
        if start >= (stop := min(stop, self.size)):
            return b""
        return _whole(self)[start:stop] if self.folder.ignores_ranges else self._fetch(start, stop)

    def _fetch(self, start: int, stop: int) -> bytes:
        (data,) = self._snapshot.get_many([(self.key, slice(start, stop))])
        if data is None or len(data) != stop - start:
            raise self.changed()
        return bytes(data)

    def require_unchanged(self) -> None:
        if (
            self.version is not None
            and self.version.stamp != (self.folder.version(self.key) or Version()).stamp
        ):
            raise self.changed()

    @contextmanager
    def decoding(self, kind: str) -> Iterator[None]:
        """Round a library that reads the file. Each has errors of its own."""
        try:
            yield
        except (DaskLDAError, MemoryError):
            raise
        except Exception as error:
            self.require_unchanged()
            if getattr(error, "errno", None) is not None:  # the disk failed, not the decoding
                raise
            raise DamagedStoreError(f"{self} is damaged, unfinished or not {kind}: {error}") from None

    def changed(self) -> DaskLDAError:
        return self._snapshot.changed(self.key)

    def open(self) -> "FileReader":
        return FileReader(self)


@functools.lru_cache(maxsize=1)
def _whole(file: StoredFile) -> bytes:
    """Where each range costs the whole file, it is kept."""
    return file._fetch(0, file.size)


class FileReader(io.RawIOBase):
    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._position, self._file.size if size < 0 else self._position + size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Bytes) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
