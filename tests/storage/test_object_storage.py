import xarray as xr
from numpy.testing import assert_allclose
from zarr.storage import FsspecStore

import dask_lda
from tests.support import assert_same_model, write_store


def test_fit_transform_and_load(scheduler, small_spans, bucket, data):
    storage = {"storage_options": bucket.options}
    write_store(FsspecStore.from_url(f"{bucket.url}/store.zarr", bucket.options), *data)
    features = dask_lda.Input(f"{bucket.url}/store.zarr", **storage)
    dask_lda.LinearDiscriminantAnalysis().fit(features).save(f"{bucket.url}/model", **storage)
    model = dask_lda.load(f"{bucket.url}/model", **storage)
    assert_same_model(model, dask_lda.LinearDiscriminantAnalysis().fit(*data))
    for _ in range(2):
        dask_lda.to_zarr(model.transform(features), f"{bucket.url}/out", overwrite=True, **storage)
        assert_allclose(
            xr.open_zarr(f"{bucket.url}/out", **storage).scores, model.transform(data[0]), atol=1e-12
        )
