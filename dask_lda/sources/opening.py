"""From whatever the user passed to a `Source`."""

from dataclasses import replace

import numpy as np

from dask_lda import compat
from dask_lda.errors import InputError
from dask_lda.sources.arrays import is_anndata, is_frame, is_lazy_frame, is_series, is_xarray, open_array
from dask_lda.sources.base import ROLES, Request, Source
from dask_lda.sources.dask import shuffled, with_known_sizes
from dask_lda.sources.finding import find_groups, stores_at
from dask_lda.sources.grids.choosing import chooses_rows
from dask_lda.sources.groups import open_groups
from dask_lda.sources.location import LOCATIONS, Input, is_arrow_source, paths_in


def reusable(features: object) -> object:
    """For a call that opens its input twice."""
    if isinstance(features, Input):
        return replace(features, location=reusable(features.location))
    if not hasattr(type(features), "read_next_batch"):
        return features
    from dask_lda.sources.streams import spooled

    return spooled(features)


def open_source(features: object, request: Request) -> Source:
    """A `Source` is handed back as it is, so that it need be opened only once."""
    given = request.sides
    if type(features) is np.ndarray and all(side is None or type(side) is np.ndarray for side in given):
        return open_array(features, request)  # a call on one row must be quick
    if isinstance(features, Source):
        return features
    location = features if isinstance(features, Input) else Input(features)
    features = location.location
    for role, value in zip(("features", *ROLES), (features, *given), strict=True):
        in_frame = is_lazy_frame(features) and is_lazy_frame(value)  # these are computed together
        if not in_frame and compat.shuffles_in(value):
            raise shuffled(role)
    is_table = is_frame(features) or is_arrow_source(features)
    is_stored = isinstance(features, LOCATIONS) or bool(paths_in(features)) or is_anndata(features)
    if location.keep and not (is_stored or is_table):
        raise InputError(
            "keep needs a table, or input that is given by path. Take the arrays from the object itself."
        )
    if chooses_rows(location) and not (is_table or is_stored or is_xarray(features)):
        raise InputError(
            f"a {type(features).__name__} has no named parts for filters, newest or join to go by. "
            "Select its rows first."
        )
    if is_frame(features):
        from dask_lda.sources.frames import open_frame

        return open_frame(location, request)
    if any(map(is_series, given)):
        from dask_lda.sources.frames import without_series

        request = request.with_sides(without_series(given))
    groups = find_groups(location) if is_stored else None
    if groups is None and (is_stored or is_table):
        from dask_lda.sources.tables.opening import find_table, open_table

        if (table := find_table(location)) is not None:
            return open_table(table, location, request, given)

    if is_stored:
        sides = with_known_sizes(request.sides)
        source = open_groups(groups or stores_at(location), location, request.with_sides(sides))
    elif (location.features or location.exclude) and not hasattr(features, "data_vars"):
        raise InputError(f"a {type(features).__name__} has no named parts for features or exclude to name.")
    elif is_xarray(features):
        from dask_lda.sources.xarray import open_xarray

        source = open_xarray(location, request.with_sides(with_known_sizes(request.sides)))
    else:
        return open_array(features, request)
    if any(map(is_frame, given)):
        from dask_lda.sources.frames import require_coordinate_order

        require_coordinate_order(source.features[0], given)
    return source
