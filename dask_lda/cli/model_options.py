"""The options that choose and set up an estimator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from dask_lda.cli.options import Command, comma_list
from dask_lda.estimators.methods import METHODS, make_estimator


def shrinkage(text: str) -> float | str:
    return text if text == "auto" else float(text)


def shrinkages(text: str) -> list[float | str]:
    return [shrinkage(item) for item in comma_list(text)]


def numbers(text: str) -> list[float]:
    return [float(item) for item in comma_list(text)]


def count_or_name(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


@dataclass(frozen=True)
class ModelOptions:
    """The options that were given, named as the estimators name them."""

    given: dict[str, Any]

    def estimator(self, method: str, **input_options: Any) -> Any:
        return make_estimator(method, **self.given, **input_options)


def _options(*names: str) -> Callable[[Command], Command]:
    """Add these options to a command, and pass them as `ModelOptions`, in the argument `options`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            given = {name: value for name in names if (value := values.pop(name)) is not None}
            return command(**values, options=ModelOptions(given))

        decorated: Command = gathered
        for name in reversed(names):
            decorated = OPTIONS[name](decorated)
        return decorated

    return decorate


OPTIONS = {
    "n_components": click.option(
        "--components", "n_components", type=int, help="Scores to keep. [default: classes - 1]"
    ),
    "priors": click.option(
        "--priors", type=numbers, metavar="P,P,...", help="In the order of the sorted classes."
    ),
    "shrinkage": click.option(
        "--shrinkage", type=shrinkage, metavar="0..1|auto", help="Shrink the within-class scatter."
    ),
    "shrinkage_target": click.option(
        "--shrinkage-target", type=click.Choice(["identity", "diagonal"]), help="[default: identity]"
    ),
    "ridge": click.option(
        "--ridge", type=float, help="Add this to the diagonal of the within-class scatter."
    ),
    "unbiased": click.option(
        "--unbiased", is_flag=True, default=None, help="Divide by rows - classes, as R does."
    ),
    "min_eigenvalue": click.option(
        "--min-eigenvalue", type=float, help="Drop the components whose eigenvalue is less."
    ),
    "criterion": click.option(
        "--criterion",
        type=click.Choice(["ratio_trace", "trace_ratio"]),
        help="trace_ratio gives orthonormal directions.",
    ),
    "precision": click.option(
        "--precision",
        type=click.Choice(["auto", "double"]),
        help="double forbids float32 products. [default: auto]",
    ),
    "device": click.option(
        "--device", type=click.Choice(["cpu", "cuda"]), help="Where the products run. [default: cpu]"
    ),
    "shrinkages": click.option(
        "--shrinkages", type=shrinkages, metavar="S,S,...", help="cv: the shrinkages to try."
    ),
    "cv": click.option(
        "--cv", type=count_or_name, metavar="COUNT|NAME", help="cv: folds, or an array of them. [default: 5]"
    ),
    "random_state": click.option(
        "--seed", "random_state", type=int, help="cv, kernel: of the folds or landmarks. [default: 0]"
    ),
    "pooling": click.option(
        "--pooling", type=float, metavar="0..1", help="qda: blend toward the pooled covariance."
    ),
    "kernel": click.option(
        "--kernel", type=click.Choice(["rbf", "polynomial", "linear"]), help="kernel: [default: rbf]"
    ),
    "gamma": click.option("--gamma", type=float, help="kernel: the scale. [default: from the data]"),
    "degree": click.option("--degree", type=int, help="kernel: of the polynomial. [default: 3]"),
    "coef0": click.option("--coef0", type=float, help="kernel: the polynomial's constant. [default: 1]"),
    "n_landmarks": click.option(
        "--landmarks", "n_landmarks", type=int, help="kernel: how many. [default: 1000]"
    ),
}

method_option = click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    default="lda",
    show_default=True,
    help="Linear, quadratic or kernel analysis, or linear with its shrinkage cross-validated.",
)
groups_option = click.option(
    "--groups", metavar="NAME", help="cv: an array or column of groups to keep in one fold."
)
model_options = _options(*OPTIONS)
linear_options = _options(
    "shrinkages",
    "cv",
    "random_state",
    "priors",
    "shrinkage_target",
    "ridge",
    "unbiased",
    "precision",
    "device",
)
statistics_options = _options("precision", "device")
