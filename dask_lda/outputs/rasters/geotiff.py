"""A GeoTIFF with the bands of all the results, one after the other."""

import errno
import itertools
import math
import os
import warnings
from typing import Any

import numpy as np
import xarray as xr

from dask_lda.errors import InputError, import_extra
from dask_lda.outputs.rasters.bands import Raster
from dask_lda.sources.base import feature_name

CACHE_BYTES = 2**28
MOST_BANDS = 2**16 - 1


def write_geotiff(path: str, raster: Raster) -> None:
    rasterio = import_extra("rasterio", "raster")
    if len(raster.sample_dims) < 2:
        raise InputError("a GeoTIFF needs results with y and x. Write rows to zarr, .nc or a table.")
    if raster.kept:
        raise InputError(f"a GeoTIFF has no place for {raster.kept[0]!r}. Write .nc or zarr.")
    (y, x), results = raster.sample_dims[-2:], list(raster.results.values())
    names = [band for name in raster.results for band in _band_names(raster, name)]
    if len(names) > MOST_BANDS:
        raise InputError(f"a GeoTIFF holds {MOST_BANDS:,} bands, not {len(names):,}. Write .nc or zarr.")
    dtype = np.result_type(np.uint8, *(each.data.dtype for each in results))
    marks = [each.no_data() for each in results]
    no_data = math.nan if dtype.kind == "f" else next((mark for mark in marks if mark is not None), None)
    profile = {"count": len(names), "dtype": dtype, "nodata": no_data, "bigtiff": "if_safer"}
    profile |= {"tiled": True, "interleave": "band", "photometric": "minisblack"}
    profile |= {"compress": "none" if dtype.kind == "f" else "deflate", **_georeference(raster, y, x)}
    tags = {key: each.attrs[key] for each in results for key in ("model", "legend") if key in each.attrs}

    with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)  # nor was the input
        try:
            with rasterio.open(path, "w", "GTiff", raster.sizes[x], raster.sizes[y], **profile) as file:
                file.descriptions = names
                file.update_tags(**tags)
                for window, blocks in raster.blocks(results):
                    first_band = 1
                    for each, block, mark in zip(results, blocks, marks, strict=True):
                        shape = each.data.shape[:-2]
                        bands = np.arange(math.prod(shape)).reshape(shape) + first_band
                        *within, rows, columns = (window.get(d, slice(0, raster.sizes[d])) for d in each.dims)
                        values = block.astype(dtype, copy=False).reshape(-1, *block.shape[-2:])
                        if mark not in (None, no_data):
                            values = np.where(values == mark, dtype.type(no_data), values)
                        place = rasterio.windows.Window.from_slices(rows, columns)
                        file.write(values, bands[tuple(within)].ravel().tolist(), place)
                        first_band += bands.size
            with rasterio.open(path) as file:
                _require_every_tile(file, os.path.getsize(path))
        except rasterio.errors.RasterioIOError as error:
            raise OSError(errno.EIO, str(error.__cause__ or error)) from None


def _require_every_tile(file: Any, n_bytes: int) -> None:
    """GDAL writes its last tiles as it closes the file, and rasterio raises no failure of that."""
    for band, ((row, column), _) in itertools.product(file.indexes, file.block_windows(1)):
        items = (f"BLOCK_{item}_{column}_{row}" for item in ("OFFSET", "SIZE"))
        start, size = (int(file.get_tag_item(item, "TIFF", band) or 0) for item in items)
        if not size or start + size > n_bytes:
            raise OSError(errno.EIO, "not all tiles were stored. Is the disk full?")


def _band_names(raster: Raster, name: str) -> list[str]:
    dims = raster.results[name].dims[:-2]
    stored = {
        dim: (dim, np.asarray(each.data), each.attrs) for dim, each in raster.others.items() if dim in dims
    }
    decoded = xr.decode_cf(xr.Dataset(coords=stored), decode_timedelta=False)
    entries = (
        map(feature_name, decoded[dim].values if dim in stored else range(raster.sizes[dim])) for dim in dims
    )
    return ["_".join(words) for words in itertools.product([name], *entries)]


def _georeference(raster: Raster, y: str, x: str) -> dict[str, Any]:
    """The coordinates decide, since a stored transform is stale once an array has been sliced."""
    import_extra("rioxarray", "raster")
    affine, attrs = import_extra("rasterio", "raster").Affine, next(iter(raster.results.values())).attrs
    mapping = {} if raster.mapping is None else raster.others[raster.mapping].attrs
    named = attrs.get("crs") or attrs.get("crs_wkt") or attrs.get("_CRS", {}).get("wkt")
    place = xr.DataArray(0, {"spatial_ref": ((), 0, mapping)}).rio
    crs = place.crs or named
    transform = affine(*attrs.get("transform", affine.identity())[:6])
    if "GeoTransform" in mapping:
        transform = affine.from_gdal(*map(float, mapping["GeoTransform"].split()))
    points = place.get_gcps() if transform.is_identity else None
    if x in raster.others and y in raster.others and transform.is_rectilinear:
        (left, width), (top, height) = _axis(raster, x, transform.a), _axis(raster, y, transform.e)
        found = affine(width, 0, left, 0, height, top)
        transform = transform if transform.almost_equals(found, 1e-7 * abs(width)) else found
    for point in points or ():  # the coordinates then count the pixels of the whole image
        point.col = (point.col - transform.c) / transform.a
        point.row = (point.row - transform.f) / transform.e
    return {"crs": crs} | ({"gcps": points} if points else {"transform": transform})


def _axis(raster: Raster, dim: str, stored_step: float) -> tuple[float, float]:
    """The edge of the first pixel, and the step."""
    centres = np.asarray(raster.others[dim].data)
    if centres.dtype.kind in "iuf":
        centres = centres.astype(float)
        step = np.diff(centres).mean() if len(centres) > 1 else stored_step
        if np.abs(centres - centres[0] - step * np.arange(len(centres))).max() < abs(step) / 20:
            return centres[0] - step / 2, step
    raise InputError(f"{dim!r} is not evenly spaced, as a GeoTIFF's pixels are. Write .nc or zarr.")
