"""A real S3 server on loopback, with and without a delay on each request."""

import asyncio
import multiprocessing
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import s3fs

import dask_lda
from benchmarks.data import GiB, Shape, scratch, store
from benchmarks.harness import Bench, Row, duration
from benchmarks.stores import eigenvalues

DELAY_SECONDS = 0.03
KEYS = {"key": "benchmark", "secret": "benchmark-secret"}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def relay(port: int, server_port: int, delay: float) -> None:
    """Pass connections on to the server, holding back what the client sends."""

    async def pump(reader: Any, writer: Any, wait: float) -> None:
        with suppress(OSError):
            while data := await reader.read(2**22):
                await asyncio.sleep(wait)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(from_client: Any, to_client: Any) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server_port, limit=2**22)
        await asyncio.gather(pump(from_client, to_server, delay), pump(from_server, to_client, 0))

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())


def _wait_for(port: int) -> dict[str, str]:
    for _ in range(300):
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            return {"endpoint_url": f"http://127.0.0.1:{port}", **KEYS}
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


def s3(bench: Bench) -> Iterator[Row]:
    if not shutil.which("minio"):
        yield Row("Fit from S3", "not run: needs `minio`")
        return
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with ExitStack() as stack:
        folder, port = stack.enter_context(scratch(bench, "minio")), _free_port()
        settings = {
            "MINIO_ROOT_USER": KEYS["key"],
            "MINIO_ROOT_PASSWORD": KEYS["secret"],
            "HOME": str(folder),
        }
        settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        stack.callback(
            stack.enter_context(subprocess.Popen(command, env=os.environ | settings, **quiet)).kill
        )
        files = s3fs.S3FileSystem(**_wait_for(port))
        files.mkdir("benchmark")
        # Both runs go through a relay, so that they differ by the delay alone.
        routes = {}
        for delay in (0, DELAY_SECONDS):
            own_port = _free_port()
            process = multiprocessing.get_context("spawn").Process(target=relay, args=(own_port, port, delay))
            process.start()
            stack.callback(process.kill)
            routes[str(delay)] = _wait_for(own_port)

        for name, shape in {"8 MiB": Shape(256, 100, 8192), "256 KiB": Shape(128, 20, 512)}.items():
            url = f"s3://benchmark/{shape.features}.zarr"
            with store(bench, shape.scaled(bench), GiB / 2) as path:
                files.put(str(path), url, recursive=True)
            inputs = {
                delay: dask_lda.Input(url, storage_options=options) for delay, options in routes.items()
            }
            near, far = bench.times(
                {key: lambda data=data: eigenvalues(data) for key, data in inputs.items()}
            ).values()
            yield Row(
                f"Fit 512 MiB from S3, 30 ms a request, {name} chunks",
                duration(far),
                f"{far / near:.2f} × no delay",
            )
