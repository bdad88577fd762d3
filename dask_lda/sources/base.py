"""What the engine asks of any input."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from dask.task_spec import GraphNode, Task
from dask.typing import DaskCollection, Key

from dask_lda.compat import producing_task
from dask_lda.core.arrays import Array
from dask_lda.core.row_selection import RowOptions, keep_rows, wanted_rows
from dask_lda.core.rows import RowBlock
from dask_lda.stores.folder import Folder
from dask_lda.stores.variables import Variable

if TYPE_CHECKING:
    import xarray as xr

MiB = 2**20
A = TypeVar("A")
T = TypeVar("T")
SharedTasks: TypeAlias = dict[Key, GraphNode]


class Sides(NamedTuple, Generic[T]):
    """What goes beside the features."""

    labels: T
    weights: T
    groups: T


ROLES = Sides._fields


@dataclass(frozen=True)
class Request:
    """How to open some features.

    sides : the labels, weights and groups: each an array, a name, or None
    feature_names : the features that a model was fitted on; named input is put in their order
    feature_dim : the dimension that they lay along
    """

    sides: Sides[object] = Sides(None, None, None)
    options: RowOptions = RowOptions()
    feature_names: tuple[str, ...] | None = None
    feature_dim: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "sides", Sides(*self.sides))

    def with_sides(self, sides: Iterable[object]) -> "Request":
        return replace(self, sides=Sides(*sides))

    @property
    def known_dim(self) -> str | int | Sequence[str | int] | None:
        return self.feature_dim if self.options.feature_dim is None else self.options.feature_dim


def feature_name(label: object) -> str:
    """A column label or a coordinate as text, alike whatever type or unit it is held in."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


class Span(ABC):
    """The rows that one task covers. It is read as it is iterated, and may be iterated again.

    If it has labels, its blocks hold only the rows that take part in a fit; if not, every row.
    """

    @abstractmethod
    def __iter__(self) -> Iterator[RowBlock]: ...

    def arrange(self, results: Sequence[Array]) -> Array:
        """Put one result for each block together, in the shape of the span."""
        return results[0] if len(results) == 1 else np.concatenate(results)


def ahead(
    function: Callable[[A], T], items: Iterable[A], depth: int, queued: int = 0
) -> Generator[T, None, None]:
    """Like `map`, but with `depth` calls under way while the caller works, and more that are `queued`."""
    if not depth:
        yield from map(function, items)
        return
    items = iter(items)
    with ThreadPoolExecutor(depth) as pool:
        pending = deque(pool.submit(function, item) for item in itertools.islice(items, depth + queued))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield result


def select_labels(block: RowBlock, options: RowOptions) -> RowBlock:
    """`select_rows` for a block without features."""
    return keep_rows(block, *wanted_rows(block, options), replace(options, missing="raise"))


@dataclass(frozen=True)
class SpanSize:
    """How much one task should cover.

    With `threads`, the work is shared evenly among them. Without, spans keep their edges when the
    input grows, so that finished ones can be reused.
    """

    n_bytes: float
    threads: int | None = None
    most_rows: float = 2**22  # a span's labels are held in memory
    most_units: float = math.inf
    most_spans: int = 8192

    def units(self, n_units: int, unit_bytes: float, unit_rows: float) -> int:
        """How many units (chunks, blocks or row groups) to join into one span."""
        by_rows = max(1, self.most_rows // max(unit_rows, 1))
        units = int(max(1, min(self.n_bytes // max(unit_bytes, 1), by_rows, self.most_units)))
        while n_units > self.most_spans * units and units < by_rows:
            units = int(min(4 * units, by_rows))
        if self.threads is None:
            return units
        worth_sharing = max(1, min(self.threads, int(n_units * unit_bytes // (2 * MiB))))
        units += units // 4  # slightly larger spans are better than one more round of them
        n_spans = worth_sharing * math.ceil(max(n_units, 1) / units / worth_sharing)
        return math.ceil(max(n_units, 1) / n_spans)


@dataclass(frozen=True, repr=False)
class Plan:
    """A source cut into spans.

    spans : graph nodes, in C order, each of which evaluates to a `Span`
    chunks : the spans' sizes along each sample dimension, as Dask writes them; NaN where unknown
    block_bytes : the memory that reading takes in one task
    shared, dependencies : further tasks and Dask collections that the nodes refer to
    identities : gives for each span a text that changes with the stored objects under it, if they have one
    partitions : for each span of a table, the partition keys of its first rows
    pieces : for each span of a table, the identity of its last piece, which no filter or label changes
    """

    spans: Sequence[GraphNode]
    chunks: tuple[tuple[float, ...], ...]
    block_bytes: float
    shared: Mapping[Key, GraphNode] = field(default_factory=dict)
    dependencies: Sequence[DaskCollection] = ()
    identities: Callable[[], list[str] | None] = lambda: None
    partitions: Sequence[Mapping[str, Any]] = ()
    pieces: Sequence[str | None] = ()

    def task(self, key: Key, function: Callable[..., object], *arguments: object) -> Task:
        """A task that covers a span.

        Unless told that such tasks make their own data, a scheduler sends a handful of them all to
        the one worker that holds the model.
        """
        return (Task if self.dependencies else producing_task)(key, function, *arguments)


@dataclass(frozen=True, repr=False)
class Samples:
    """What the rows are called, so that results can be called the same.

    coordinates : gives the variables to write beside a result
    attrs : attributes that a result inherits, such as its map projection
    xarray_coords : if results are to be xarray objects, their coordinates
    kept : the names of the arrays or columns that the user asked to keep
    identity : gives a text that changes with coordinates and kept arrays; None if the store cannot tell
    """

    dims: tuple[str, ...] = ("sample",)
    coordinates: Callable[[], dict[str, Variable]] = dict
    attrs: Mapping[str, object] = field(default_factory=dict)
    xarray_coords: "xr.Coordinates | None" = None
    kept: tuple[str, ...] = ()
    identity: Callable[[], str | None] = str


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Source(ABC):
    """Features, with their labels, weights and groups if any were given.

    A source does not change once it is opened, so that many passes and estimators can share one.
    """

    dtype: np.dtype[Any]  # of the features, once decoded
    rounding: Array  # for each feature, see `rounding_of`
    options: RowOptions = RowOptions()
    n_rows: int | None = None
    feature_names: tuple[str, ...] | None = None
    feature_dim: str | None = None
    samples: Samples = Samples()
    folders: tuple[Folder, ...] = ()  # where the input lies; no output may touch these
    is_lazy: bool = True  # whether results are Dask arrays
    is_local: bool = False  # whether it lives in this process, so that a cluster would only slow it
    reads_features: bool = True
    # Where labels are repeated along a dimension: from positions of rows to those of their labels.
    label_position: Callable[[Array], Array] | None = None

    @property
    def n_features(self) -> int:
        return len(self.rounding)

    @property
    def n_bytes(self) -> int | None:
        return None if self.n_rows is None else self.n_rows * self.n_features * self.dtype.itemsize

    @abstractmethod
    def plan(self, size: SpanSize) -> Plan: ...

    def numbered(self) -> "Source":
        """A source whose blocks know their rows' numbers in the whole input. That may cost a pass."""
        return self

    def repeatable(self) -> "Source":
        """A source that can be read more than once. That may cost a copy."""
        return self

    def flowing(self) -> Iterator[Span] | None:
        """If the rows come only once, and so cannot be planned: short spans that hold them in turn."""
        return None

    def labels_only(self) -> "Source":
        """The same rows, for a pass that needs no features. Rows that lack one may be among them."""
        return replace(self, reads_features=False)
