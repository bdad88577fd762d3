"""The options that choose and set up an estimator."""

from dataclasses import asdict, dataclass
from typing import Any

import click

import dask_lda
from dask_lda.cli.options import bundle, comma_list


def shrinkage(text: str) -> float | str:
    return text if text == "auto" else float(text)


def numbers(text: str) -> list[float]:
    return [float(item) for item in comma_list(text)]


@dataclass(frozen=True)
class ModelOptions:
    """Named as the estimators name them. None stands for an option that was not given."""

    n_components: int | None
    priors: list[float] | None
    shrinkage: float | str | None
    shrinkage_target: str | None
    ridge: float | None
    unbiased: bool | None
    min_eigenvalue: float | None
    precision: str | None

    def estimator(self, **input_options: Any) -> Any:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return dask_lda.LinearDiscriminantAnalysis(**given, **input_options)


precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "double"]),
    help="double forbids float32 products. [default: auto]",
)

model_options = bundle(
    "options",
    ModelOptions,
    click.option("--components", "n_components", type=int, help="Scores to keep. [default: classes - 1]"),
    click.option("--priors", type=numbers, metavar="P,P,...", help="In the order of the sorted classes."),
    click.option("--shrinkage", type=shrinkage, metavar="0..1|auto", help="Shrink the within-class scatter."),
    click.option(
        "--shrinkage-target", type=click.Choice(["identity", "diagonal"]), help="[default: identity]"
    ),
    click.option("--ridge", type=float, help="Add this to the diagonal of the within-class scatter."),
    click.option("--unbiased", is_flag=True, default=None, help="Divide by rows - classes, as R does."),
    click.option("--min-eigenvalue", type=float, help="Drop the components whose eigenvalue is less."),
    precision_option,
)
