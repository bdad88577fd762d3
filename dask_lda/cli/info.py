"""The command that describes what is stored at a path."""

from typing import Any

import click

import dask_lda
from dask_lda.cli.options import json_option, storage_option
from dask_lda.cli.printing import print_facts


@click.command()
@click.argument("path")
@storage_option
@json_option
def info(path: str, storage_options: dict[str, Any], as_json: bool) -> None:
    """Describe a model, statistics, an output or any zarr store."""
    from dask_lda.report.summary import describe
    from dask_lda.sources.zarr_input import ZarrInput
    from dask_lda.storage.folder import open_folder
    from dask_lda.storage.manifest import read_manifest

    folder = open_folder(path, storage_options)
    manifest = read_manifest(folder)
    if manifest is not None and manifest["kind"] != "output":
        print_facts(describe(dask_lda.load(folder)) | {"format_version": manifest["format_version"]}, as_json)
        return
    facts: dict[str, Any] = (
        {"kind": "output", "model": manifest.get("model")} if manifest else {"kind": "zarr store"}
    )
    arrays = {
        name: {"shape": list(array.shape), "chunks": list(array.chunks), "dtype": str(array.dtype)}
        for name, array in ZarrInput(folder, None).arrays().items()
    }
    lines = {f"array {name!r}": description for name, description in arrays.items()}
    print_facts(facts | ({"arrays": arrays} if as_json else lines), as_json)
