"""Where stored data lies, and how to open it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_lda.storage.folder import redact


@dataclass(frozen=True, repr=False)
class Input:
    """Stored data, with the options that a bare path cannot carry. Pass it wherever `X` goes.

    Parameters
    ----------
    location : path, URL, zarr store or zarr group
    features : the name of the feature array (default "X"), or several names of one feature each
    keep : arrays or columns to carry into an output beside the results
    storage_options : for fsspec, such as an endpoint or credentials
    """

    location: Any
    features: str | Sequence[str] | None = None
    keep: Sequence[str] = ()
    storage_options: dict[str, Any] | None = field(default=None, kw_only=True)

    @property
    def feature_list(self) -> list[str] | None:
        return [self.features] if isinstance(self.features, str) else list(self.features or ()) or None

    def __repr__(self) -> str:
        return redact(f"Input({str(self.location)!r}, features={self.features!r})")
