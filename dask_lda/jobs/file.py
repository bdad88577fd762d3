"""The job file: what it may say, and how it is read."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from dask_lda.errors import InputError
from dask_lda.sources.location import Input, is_address


def _beside_the_file(location: str, info: ValidationInfo) -> str:
    directory: Any = info.context
    return location if "://" in location else str(directory / os.path.expanduser(location))


def _name_or_path(name: str, info: ValidationInfo) -> str:
    """An array may be named within its group, or by a path of its own."""
    path = _beside_the_file(name, info)
    return path if is_address(name) and os.path.exists(path) else name


Location = Annotated[str, Field(min_length=1), AfterValidator(_beside_the_file)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_name_or_path)]
Result = Literal["scores", "prediction", "probability"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class SourceSection(Section):
    """Where a stage's rows lie. Apart from `source`, the keys are those of `Input`."""

    source: Location | None = None
    features: Name | list[Name] | None = None
    format: str | None = None
    sheet: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    text_labels: bool | None = None
    multiline: bool | None = None

    @property
    def reading(self) -> dict[str, Any]:
        return self.model_dump(include=set(SourceSection.model_fields), exclude_none=True)


class InputSection(SourceSection):
    source: Location
    exclude: list[str] = []
    labels: Name = "y"
    weights: Name | None = None
    groups: Name | None = None
    ignore_label: bool | int | float | str | None = None
    feature_dim: int | str | None = None
    missing: Literal["raise", "drop"] | None = None
    absent_chunks: Literal["raise", "fill"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The estimator's input options, as far as they were given."""
        names = {"ignore_label", "feature_dim", "missing", "absent_chunks"}
        return self.model_dump(include=names, exclude_none=True)


class ModelSection(Section):
    """A saved model, or else a method. Every other key is an option of that method."""

    model_config = ConfigDict(extra="allow")

    path: Location | None = None
    method: str = "lda"

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class EvaluateSection(SourceSection):
    labels: Name | None = None
    weights: Name | None = None
    min_accuracy: float = Field(default=0, ge=0, le=1)


class ProjectSection(SourceSection):
    results: list[Result] | None = None
    keep: list[Name] = []


class OutputSection(Section):
    path: Location
    keep_runs: int = Field(default=3, ge=1)  # a reader may have followed the pointer just before it moved
    report: bool = True


class Job(Section):
    input: InputSection
    model: ModelSection = ModelSection()
    evaluate: EvaluateSection | None = None
    project: ProjectSection = ProjectSection()
    output: OutputSection
    storage_options: dict[str, Any] = Field(default={}, repr=False)

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.model.path and (others := sorted(self.model.model_fields_set - {"path"})):
            raise ValueError(
                f"model.path names a model that is used as it is, so leave out model.{others[0]}"
            )
        if misplaced := sorted(self.model.options.keys() & InputSection.model_fields.keys()):
            raise ValueError(f"model.{misplaced[0]} belongs under [input]")
        if self.input.groups and self.model.method != "cv":
            raise ValueError('input.groups needs model.method = "cv"')
        return self

    def location_of(self, section: SourceSection, keep: Sequence[str] = ()) -> Input:
        """A stage reads the input as the fit does. Another source shares only the names of the features."""
        inherited: dict[str, Any] = self.input.reading | {"exclude": self.input.exclude}
        if section.source not in (None, self.input.source):
            inherited = {"features": self.input.features}
        keys = inherited | section.reading
        return Input(keys.pop("source"), keep=keep, storage_options=self.storage_options, **keys)


def read_job(path: str | os.PathLike[str]) -> Job:
    """Read and check a job file. Its relative paths are taken from where it lies."""
    try:
        content = tomllib.loads(Path(path).read_text("utf-8"))
    except OSError as error:
        raise InputError(f"cannot read the job file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    try:
        return Job.model_validate(content, context=Path(path).absolute().parent)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing, so it is the better one to name.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explain(first)}") from None


def _explain(problem: Mapping[str, Any]) -> str:
    place = [str(part) for part in problem["loc"][:2]]
    key = ".".join(place)
    if not place:
        return f"{problem['ctx']['error']}."
    if problem["type"] == "extra_forbidden":
        known = _keys_of(place[0]) if len(place) > 1 else list(Job.model_fields)
        if close := difflib.get_close_matches(place[-1], known, 1):
            return f"there is no key {key!r}. Did you mean {close[0]!r}?"
        return f"there is no key {key!r}. The keys there are: {', '.join(known)}."
    if problem["type"] == "missing":
        return f"{key} is required." if len(place) > 1 else f"the section [{key}] is required."
    if len(place) == 1:  # the value is not shown, because that of storage_options may be a secret
        return f"{key} must be a section, written [{key}]."
    return f"{key} is {problem['input']!r}, but {problem['msg'].removeprefix('Input ')}."


def _keys_of(section: str) -> list[str]:
    annotation: Any = Job.model_fields[section].annotation
    return list((get_args(annotation) or [annotation])[0].model_fields)
