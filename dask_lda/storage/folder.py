"""A folder of objects, on a local disk or in any zarr store, with retries."""

import asyncio
import errno
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tenacity
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

from dask_lda.errors import DaskLDAError, InputError, TransientError

T = TypeVar("T")
Bytes: TypeAlias = Any  # anything with the buffer protocol
Request: TypeAlias = tuple[str, slice | None]  # a key, and a range of bytes such as [10:20] or [-16:]

ATTEMPTS = 7
REQUESTS_IN_FLIGHT = 64
PERMANENT = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)


def redact(text: str) -> str:
    """Remove what may be a credential from each URL in the text: the user part and the query."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, OSError):
        lasting = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG)
        return not isinstance(error, PERMANENT) and error.errno not in lasting
    # The clients of object stores have exception classes of their own.
    about_access = "Credentials" in type(error).__name__ or getattr(error, "status", None) in (401, 403)
    programming = isinstance(error, DaskLDAError | ValueError | TypeError | NotImplementedError | MemoryError)
    return isinstance(error, Exception) and not about_access and not programming


def with_retries(action: Callable[[], T], what: Callable[[], str]) -> T:
    """Call `action`, backing off after transient errors. `what` describes it, as in "read x"."""
    try:
        try:
            return action()  # most calls succeed, and are too quick to pay for a retry object
        except Exception as error:
            if not _is_transient(error):
                raise
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_random_exponential(0.1, max=5),
            stop=tenacity.stop_after_attempt(ATTEMPTS - 1) | tenacity.stop_after_delay(60),
            reraise=True,
        )(action)
    except (DaskLDAError, MemoryError):
        raise
    except Exception as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        kind = TransientError if full or _is_transient(error) else InputError
        # The cause is dropped because its text may hold a signed URL.
        raise kind(redact(f"could not {what()}: {error or type(error).__name__}")) from None


class Folder(ABC):
    """Objects under a prefix. Each write is atomic. A folder can be sent to workers."""

    is_remote: bool
    is_shared: bool  # whether other processes can see it

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @property
    @abstractmethod
    def address(self) -> str:
        """Where this is, in one spelling, without credentials."""

    @property
    @abstractmethod
    def parent(self) -> "Folder | None": ...

    @abstractmethod
    def store_path(self) -> StorePath: ...

    @abstractmethod
    def _get(self, key: str, part: slice | None) -> Bytes | None: ...

    @abstractmethod
    def _put(self, key: str, pieces: Sequence[Bytes]) -> None: ...

    @abstractmethod
    def _list(self) -> dict[str, str | None]: ...

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    def get(self, key: str, part: slice | None = None) -> Bytes | None:
        """An object's bytes, or None if it is absent."""
        return with_retries(lambda: self._get(key, part), lambda: f"read {self}/{key}")

    def get_many(self, requests: Sequence[Request]) -> Iterable[Bytes | None]:
        return (self.get(*request) for request in requests)

    def put(self, key: str, *pieces: Bytes) -> None:
        with_retries(lambda: self._put(key, pieces), lambda: f"write {self}/{key}")

    def delete(self, key: str) -> None:
        with_retries(lambda: self._delete(key), lambda: f"delete {self}/{key}")

    def names(self) -> list[str]:
        """What lies directly in this folder."""
        return sorted(with_retries(self._names, lambda: f"list {self}"))

    def listing(self) -> dict[str, str | None]:
        """Every object below, with a text that changes whenever it does, if the store gives one."""
        return with_retries(self._list, lambda: f"list {self}")

    def copy(self, key: str, target: "Folder") -> None:
        if (data := self.get(key)) is None:
            raise TransientError(f"{self}/{key} vanished while it was being copied.")
        target.put(key, data)

    def remove(self) -> None:
        """Delete everything below."""
        for key in self.listing():
            self.delete(key)

    def flush(self) -> None:  # noqa: B027 - an object store is durable once it has answered
        """Make what was written survive a power cut."""

    def contains(self, other: "Folder") -> bool:
        return f"{other.address}/".startswith(f"{self.address.rstrip('/')}/")

    def __repr__(self) -> str:
        return self.address


class LocalFolder(Folder):
    is_remote = False
    is_shared = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))  # workers have their own directory

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(os.path.join(self.path, name))

    @property
    def address(self) -> str:
        return Path(self.path).as_posix()

    @property
    def parent(self) -> "LocalFolder | None":
        above = os.path.dirname(self.path)
        return None if above == self.path else LocalFolder(above)

    def store_path(self) -> StorePath:
        return StorePath(LocalStore(self.path, read_only=True))

    def _get(self, key: str, part: slice | None) -> Bytes | None:
        try:
            with open(f"{self.path}/{key}", "rb") as file:
                start, stop, _ = (part or slice(None)).indices(os.fstat(file.fileno()).st_size)
                data = np.empty(max(0, stop - start), np.uint8)  # unlike bytes, it gets huge pages
                if start:
                    file.seek(start)
                return data[: file.readinto(data.data)]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _replace(self, key: str, create: Callable[[Path], object]) -> None:
        path = Path(self.path, key)
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            create(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _put(self, key: str, pieces: Sequence[Bytes]) -> None:
        def write(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines(pieces)

        self._replace(key, write)

    def copy(self, key: str, target: Folder) -> None:
        if isinstance(target, LocalFolder):
            with suppress(OSError):  # not every file system has hard links
                return target._replace(key, lambda path: path.hardlink_to(Path(self.path, key)))
        return super().copy(key, target)

    def _list(self) -> dict[str, str | None]:
        found: dict[str, str | None] = {}
        for directory, _, names in os.walk(self.path, onerror=_raise_unless_absent, followlinks=True):
            prefix = Path(directory).relative_to(self.path).as_posix()
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.stat(f"{directory}/{name}")
                    key = name if prefix == "." else f"{prefix}/{name}"
                    found[key] = f"{status.st_size}:{status.st_mtime_ns}"
        return found

    def _names(self) -> list[str]:
        return os.listdir(self.path) if os.path.isdir(self.path) else []

    def _delete(self, key: str) -> None:
        Path(self.path, key).unlink(missing_ok=True)

    def remove(self) -> None:
        if os.path.isdir(self.path):
            with_retries(lambda: shutil.rmtree(self.path), lambda: f"delete {self}")

    def flush(self) -> None:
        if os.name != "posix":  # elsewhere, neither folders nor files opened for reading can be synced
            return
        for path in [*Path(self.path).rglob("*"), Path(self.path), Path(self.path).parent]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


class StoreFolder(Folder):
    def __init__(self, store: Store, prefix: str = "") -> None:
        self.store, self.prefix = store, prefix.strip("/")
        self.is_shared = not isinstance(self._innermost, MemoryStore)
        self.is_remote = self.is_shared

    @property
    def _innermost(self) -> Store:
        store = self.store
        while isinstance(store, WrapperStore):
            store = store._store
        return store

    def _key(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def __truediv__(self, name: str) -> "StoreFolder":
        return StoreFolder(self.store, self._key(name.strip("/")))

    @property
    def address(self) -> str:
        store = self._innermost
        if isinstance(store, LocalStore):
            return LocalFolder(store.root / self.prefix).address
        root = store.fs.unstrip_protocol(store.path) if isinstance(store, FsspecStore) else str(store)
        return f"{redact(root).rstrip('/')}/{self.prefix}".rstrip("/")

    @property
    def parent(self) -> "StoreFolder | None":
        store = self.store
        if self.prefix:
            return StoreFolder(store, self.prefix.rpartition("/")[0])
        if isinstance(store, FsspecStore) and "/" in store.path.split("://")[-1].strip("/"):
            return StoreFolder(
                FsspecStore(store.fs, store.read_only, store.path.rstrip("/").rpartition("/")[0])
            )
        return None

    def store_path(self) -> StorePath:
        return StorePath(self.store, self.prefix)

    async def _fetch(self, key: str, part: slice | None) -> Bytes | None:
        byte_range = None
        if part is not None:
            byte_range = (
                SuffixByteRequest(-part.start)
                if part.stop is None
                else RangeByteRequest(part.start, part.stop)
            )
        data = await self.store.get(self._key(key), default_buffer_prototype(), byte_range)
        return None if data is None else data.as_numpy_array()

    def _get(self, key: str, part: slice | None) -> Bytes | None:
        return sync(self._fetch(key, part))

    def get_many(self, requests: Sequence[Request]) -> Iterable[Bytes | None]:
        async def fetch_all() -> list[Any]:
            slots = asyncio.Semaphore(REQUESTS_IN_FLIGHT)

            async def fetch(request: Request) -> Bytes | None:
                async with slots:
                    return await self._fetch(*request)

            return await asyncio.gather(*map(fetch, requests), return_exceptions=True)

        answers = zip(requests, sync(fetch_all()), strict=True)
        return [self.get(*request) if isinstance(data, BaseException) else data for request, data in answers]

    def _put(self, key: str, pieces: Sequence[Bytes]) -> None:
        sync(self.store.set(self._key(key), default_buffer_prototype().buffer.from_bytes(b"".join(pieces))))

    def _delete(self, key: str) -> None:
        sync(self.store.delete(self._key(key)))

    def _forget_listings(self) -> None:
        if isinstance(store := self._innermost, FsspecStore):
            store.fs.invalidate_cache()

    def _collect(self, keys: Any) -> list[str]:
        async def collect() -> list[str]:
            return [key async for key in keys]

        self._forget_listings()
        try:
            return sync(collect())
        except FileNotFoundError:
            return []

    def _names(self) -> list[str]:
        return [name for name in self._collect(self.store.list_dir(self.prefix)) if name]

    def _list(self) -> dict[str, str | None]:
        store = self._innermost
        if isinstance(store, LocalStore):
            return LocalFolder(self.address).listing()
        if not isinstance(store, FsspecStore):
            keys = self._collect(self.store.list_prefix(self._key("")))
            return {key.removeprefix(self._key("")): None for key in keys}
        self._forget_listings()
        root = f"{store.path.rstrip('/')}/{self.prefix}".rstrip("/")
        found = sync(store.fs._find(root, detail=True))
        return {
            path.removeprefix(f"{root}/"): _version(details)
            for path, details in found.items()
            if path.startswith(f"{root}/") and not path.endswith("/")
        }

    def copy(self, key: str, target: Folder) -> None:
        source = self.store
        if isinstance(source, FsspecStore) and isinstance(target, StoreFolder):
            destination = target.store
            if isinstance(destination, FsspecStore) and destination.fs is source.fs:  # the server copies
                paths = f"{source.path}/{self._key(key)}", f"{destination.path}/{target._key(key)}"
                with_retries(lambda: sync(source.fs._cp_file(*paths)), lambda: f"copy {self}/{key}")
                return
        super().copy(key, target)


def _version(details: dict[str, Any]) -> str | None:
    stamps = (details.get(name) for name in ("ETag", "etag", "mtime", "LastModified", "updated", "created"))
    stamp = next(filter(None, stamps), None)
    return None if stamp is None else f"{details['size']}:{stamp}"


def open_folder(location: Any, storage_options: dict[str, Any] | None = None) -> Folder:
    """The folder at a path, a URL, or a zarr `Store` or `StorePath`. It need not exist."""
    if isinstance(location, Folder):
        return location
    if isinstance(location, StorePath):
        folder = open_folder(location.store)
        return folder / location.path if location.path else folder
    if isinstance(location, str) and "://" in location:
        location = _store_at(location, dict(storage_options or {}))
    if isinstance(location, FsspecStore) and isinstance(
        getattr(location.fs, "sync_fs", None), LocalFileSystem
    ):
        return LocalFolder(location.path)  # fsspec would write in place, not atomically
    if type(location) is LocalStore:
        return LocalFolder(location.root)
    if isinstance(location, Store):
        return StoreFolder(location)
    if isinstance(location, str | os.PathLike):
        return LocalFolder(location)
    raise InputError(f"expected a path, a URL or a zarr store, but got {type(location).__name__}.")


def _store_at(url: str, options: dict[str, Any]) -> Store:
    if url.startswith(("s3://", "s3a://")):
        options["config_kwargs"] = {"max_pool_connections": REQUESTS_IN_FLIGHT} | options.get(
            "config_kwargs", {}
        )
    try:
        return FsspecStore.from_url(url.rstrip("/"), options)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(redact(f"cannot open {url}: {error}")) from None
