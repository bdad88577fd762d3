"""One live writer for each output. A dead one blocks nobody."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import psutil

from dask_lda.errors import DaskLDAError, OutputConflictError
from dask_lda.storage.folder import Folder, LocalFolder, with_retries

LOCK = "lock"
HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 10.0


@contextmanager
def hold_lock(folder: Folder, output: Folder) -> Iterator[None]:
    """Hold a lock that is kept in `folder`, or raise at once if a live writer of `output` has it."""
    busy = OutputConflictError(f"another process is writing {output}. Wait for it, or write elsewhere.")
    with _file_lock(folder, busy) if isinstance(folder, LocalFolder) else _lease(folder, busy):
        yield


@contextmanager
def _file_lock(folder: LocalFolder, busy: Exception) -> Iterator[None]:
    """The operating system releases it when its holder dies."""
    path = Path(folder.path, LOCK)
    lock = filelock.FileLock(path, blocking=False)

    def acquire() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise busy from None

    with_retries(acquire, lambda: f"write in {folder.parent}")
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
        with suppress(OSError):
            path.parent.rmdir()


@contextmanager
def _lease(folder: Folder, busy: Exception) -> Iterator[None]:
    """Object stores have no locks, so the holder keeps rewriting an object, and a rival watches it."""

    def holder() -> Any:
        data = folder.get(LOCK)
        return None if data is None else json.loads(bytes(data))

    def renew() -> None:
        folder.put(LOCK, json.dumps({**me, "beat": uuid.uuid4().hex}).encode())

    def is_mine() -> bool:
        return bool((holder() or me)["token"] == me["token"])

    def keep_alive() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(DaskLDAError):  # the writes themselves report a store that stays away
                if is_mine():
                    renew()

    me = {"token": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
    seen = holder()
    if seen is not None and (seen["host"] != me["host"] or psutil.pid_exists(seen["pid"])):
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline and (now := holder()) is not None:
            if now != seen:
                raise busy
            time.sleep(HEARTBEAT_SECONDS / 4)
    renew()
    if not is_mine():
        raise busy
    done = threading.Event()
    heart = threading.Thread(target=keep_alive, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with suppress(DaskLDAError):
            if is_mine():
                folder.delete(LOCK)
