import os
import shutil
import subprocess
import time
import urllib.request
import uuid
from dataclasses import dataclass

import pytest
from distributed import Client
from hypothesis import settings

from dask_lda.engine.local_cluster import local_cluster
from tests.support import blobs, free_port, write_store

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("DASK_SCHEDULER_ADDRESS", None)


@pytest.fixture(scope="session")
def cluster():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    """Run the test on threads, and again on a cluster of processes."""
    return request.getfixturevalue("client") if request.param == "cluster" else None


@pytest.fixture
def data():
    return blobs()


@pytest.fixture
def store(tmp_path, data):
    return write_store(tmp_path / "store.zarr", *data)


@pytest.fixture
def small_spans(monkeypatch):
    """Cut even a small input into many tasks."""
    monkeypatch.setattr("dask_lda.engine.reduce.SPAN_BYTES", 1)
    monkeypatch.setattr("dask_lda.engine.reduce.SPAN_ROWS_PER_FEATURE", 0)
    monkeypatch.setattr("dask_lda.engine.apply.SPAN_CHUNKS", 1)


@dataclass
class Bucket:
    url: str
    options: dict

    @property
    def arguments(self):
        return [f"--storage-option={key}={value}" for key, value in self.options.items()]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The storage options of a MinIO server on loopback."""
    program = shutil.which("minio") or pytest.skip("minio is not installed")
    address, folder = f"127.0.0.1:{free_port()}", tmp_path_factory.mktemp("minio")
    options = {"endpoint_url": f"http://{address}", "key": "test-user", "secret": "test-secret-4f1c"}
    environment = os.environ | {
        "MINIO_ROOT_USER": options["key"],
        "MINIO_ROOT_PASSWORD": options["secret"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "HOME": str(folder),
    }
    command = [program, "server", "--quiet", "--address", address, str(folder / "data")]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            _wait_until_ready(f"http://{address}/minio/health/cluster")
            yield options
        finally:
            server.kill()


def _wait_until_ready(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            return opener.open(url, timeout=2).close()
        except OSError as error:
            getattr(error, "close", list)()
            time.sleep(0.1)
    raise TimeoutError(url)


@pytest.fixture
def bucket(s3_server):
    import s3fs

    name = f"test-{uuid.uuid4().hex}"
    s3fs.S3FileSystem(**s3_server).mkdir(name)
    return Bucket(f"s3://{name}", s3_server)
