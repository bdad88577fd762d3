"""How much a job reads, and whether its plan says so."""

from collections import Counter

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

from dask_lda import LinearDiscriminantAnalysis, latest_run, load, plan_job, run_job
from dask_lda.jobs.planning import planned
from dask_lda.sources.base import SpanSize
from dask_lda.stores import digest
from dask_lda.stores.folder import LocalFolder
from tests.jobs.support import Killed, count_reads, die_after, published, use_short_spans, write_job
from tests.sources.support import frame_of
from tests.support import append_rows, assert_same_model, blobs, files_in, run, run_json


def store_of_tiny_chunks(path, X, y):
    """Chunks of 4 rows, written as plain files, which is many times quicker than through zarr."""
    for name, values in {"X": X, "y": y}.items():
        layout = {"shape": values.shape, "dtype": values.dtype, "chunks": (4, *values.shape[1:])}
        zarr.open_group(path).create_array(name, compressors=None, **layout)
        for number, chunk in enumerate(np.split(values, len(values) // 4)):
            file = path.joinpath(name, "c", str(number), *["0"] * (values.ndim - 1))
            file.parent.mkdir(parents=True, exist_ok=True)
            chunk.tofile(file)
    return path


# Of 1,023 chunks, the last span is one short of full, which is the worst case.
@pytest.mark.parametrize("n_chunks", [1000, 1023])
def test_no_chunk_is_read_again_and_few_after_a_small_append(tmp_path, monkeypatch, n_chunks):
    X, y = blobs(4 * (n_chunks + 10))
    y[-20:] = 7
    store = store_of_tiny_chunks(tmp_path / "store.zarr", X[:-40], y[:-40])
    fixed = LinearDiscriminantAnalysis().fit(X[:-40], y[:-40])
    fixed.save(tmp_path / "model.zarr")
    jobs = [
        write_job(tmp_path, "fit.toml", project={"results": []}, output={"path": "models"}),
        write_job(
            tmp_path,
            "project.toml",
            model={"path": "model.zarr"},
            project={"results": ["scores", "prediction"]},
        ),
    ]
    reads = count_reads(monkeypatch)

    def chunks_read(job):
        reads.clear()
        run_job(job)
        assert reads["y"] <= reads["X"]
        return reads["X"]

    assert [*map(chunks_read, jobs)] == [n_chunks, n_chunks]
    assert [*map(chunks_read, jobs)] == [0, 0]
    append_rows(store, X[-40:], y[-40:])
    for job in jobs:
        assert chunks_read(job) == n_chunks % 32 + 10 <= 0.05 * n_chunks
    assert_same_model(load(latest_run(tmp_path / "models").model), LinearDiscriminantAnalysis().fit(X, y))
    assert_allclose(published(tmp_path / "out")[1].scores, fixed.transform(X), atol=1e-12)


@pytest.mark.parametrize(("last_write", "done"), [(r"\.checkpoint", (4, 0)), ("scores/c/", (6, 4))])
def test_the_plan_tells_what_a_killed_job_has_left(store, data, tmp_path, monkeypatch, last_write, done):
    use_short_spans(monkeypatch.setattr, 2)
    job, reads = write_job(tmp_path), count_reads(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_after(patch, 4, last_write)
        run_job(job)
    before = files_in(tmp_path)
    reads.clear()
    plan = run_json("run", job, "--dry-run")
    assert not reads["X"] and files_in(tmp_path) == before
    assert (plan["fit"]["done"], plan["project"]["done"]) == done and plan["fit"]["tasks"] == 6
    assert (plan["status"], plan["run"], plan["latest"]) == ("would publish", "run-000001", None)
    assert plan["memory_per_thread"] > data[0][:100].nbytes

    run_job(job)
    assert plan["bytes_to_read"] == reads["X"] * data[0][:50].nbytes
    assert (plan_job(job)["status"], plan_job(job)["bytes_to_read"]) == ("unchanged", 0)


def test_the_plan_counts_the_rows_that_a_check_reads(store, data, tmp_path, monkeypatch):
    use_short_spans(monkeypatch.setattr, 2)
    monkeypatch.setattr("dask_lda.jobs.planning.STAGE_SPANS", spans := SpanSize(2**20, most_units=2))
    for module in ("new_rows", "dry_run"):
        monkeypatch.setattr(f"dask_lda.jobs.{module}.STAGE_SPANS", spans)
    run_job(job := write_job(tmp_path, checks={"max_drift": 2}))
    append_rows(store, data[0][:100], data[1][:100])
    plan, reads = plan_job(job), count_reads(monkeypatch)
    run_job(job)
    assert plan["check"]["bytes_to_read"] == data[0][:100].nbytes
    assert plan["bytes_to_read"] == reads["X"] * data[0][:50].nbytes


def test_the_plan_for_a_person(store, tmp_path):
    plan = run("run", write_job(tmp_path, evaluate={}), "--dry-run").stdout
    assert "tasks 1, done 0, bytes to read 28.12 KiB" in plan and "84.38 KiB" in plan
    assert not (tmp_path / "out").exists()


def test_a_killed_projection_goes_on_with_its_saved_model(store, data, tmp_path, monkeypatch):
    """On another machine a refit could differ in its last bits, and so have another identity."""
    use_short_spans(monkeypatch.setattr, 2)
    job, reads = write_job(tmp_path), count_reads(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        die_after(patch, 4, "scores/c/")
        run_job(job)
    monkeypatch.setattr(LinearDiscriminantAnalysis, "fit", lambda *_, **__: pytest.fail("fitted again"))
    reads.clear()
    run_job(job)
    model, output = published(tmp_path / "out")
    assert reads["X"] == 4 and np.allclose(output.scores, model.transform(data[0]))


@pytest.mark.parametrize("source", ["store.zarr", "table"])
def test_a_job_lists_its_input_at_most_twice(store, data, tmp_path, monkeypatch, source):
    (tmp_path / "table").mkdir()
    frame_of(*data).to_parquet(tmp_path / "table/part-0.parquet")
    listings, list_folder = Counter(), LocalFolder._list

    def counting(folder):
        listings[folder.address.removeprefix(f"{tmp_path}/")] += 1
        return list_folder(folder)

    monkeypatch.setattr(LocalFolder, "_list", counting)
    results = {"results": ["scores", "prediction"], "keep": ["y"]}
    job = write_job(tmp_path, input={"source": source}, evaluate={}, project=results)
    folders = ["table"] if source == "table" else ["store.zarr/X", "store.zarr/y"]
    for perform, count in [(plan_job, 1), (run_job, 2), (run_job, 1), (plan_job, 1)]:
        listings.clear()
        perform(job)
        assert {name: n for name, n in listings.items() if name.startswith(source)} == dict.fromkeys(
            folders, count
        )


def test_a_job_scores_the_rows_that_it_opened_for_the_fit(store, tmp_path):
    with planned(write_job(tmp_path, evaluate={})) as plan:
        assert plan.evaluation.source is plan.training.source


def test_nothing_that_a_job_keeps_outlives_the_code_that_made_it(store, tmp_path, monkeypatch, request):
    job, reads = write_job(tmp_path, evaluate={}), count_reads(monkeypatch)
    request.addfinalizer(digest.code_version.cache_clear)
    (tmp_path / "package").mkdir()
    monkeypatch.setattr(digest, "__file__", str(tmp_path / "package/stores/digest.py"))
    for code, n_passes in [("a = 1", 3), ("a = 1", 0), ("a = 2", 3)]:
        (tmp_path / "package/module.py").write_text(code)
        digest.code_version.cache_clear()
        reads.clear()
        run_job(job)
        assert reads["X"] == 12 * n_passes
    assert len(list(tmp_path.glob("out/.job/checkpoints/*.checkpoint"))) == 1
