"""The mathematics, on arrays in memory. Nothing here knows of Dask, zarr or scikit-learn."""
