"""Stored objects: folders on any store, zarr chunks, publishing, and the saved formats."""
