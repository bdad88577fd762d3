"""What a notebook shows for a model or statistics. It reads no data, and draws no figure."""

from typing import Any

import jinja2

from dask_lda.core.statistics import ClassStatistics
from dask_lda.report.tables import (
    class_table,
    component_table,
    data_facts,
    feature_table,
    model_facts,
    training_tables,
)
from dask_lda.report.text import shortened, visible

MOST_ROWS = 10

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dask_lda.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def model_call(model: Any) -> str:
    """The estimator with the options that differ from its defaults, on one line."""
    return visible(shortened(" ".join(repr(model).split()), 400))


def model_html(model: Any) -> str:
    if model._unsolved is not None:  # `partial_fit` has statistics, but no model yet
        return _statistics_card(
            model_call(model), model.statistics_, {"not solved": visible(model._unsolved)}
        )
    components = [component_table(model, MOST_ROWS)] if len(getattr(model, "eigenvalues_", ())) else []
    return _card(model_call(model), model_facts(model), components + training_tables(model, MOST_ROWS))


def statistics_html(statistics: ClassStatistics) -> str:
    scatter = "for each class" if statistics.per_class else "pooled"
    return _statistics_card("ClassStatistics", statistics, {"scatter": scatter})


def _statistics_card(title: str, statistics: ClassStatistics, more: dict[str, str]) -> str:
    tables = [table(statistics, MOST_ROWS) for table in (class_table, feature_table) if statistics.n_rows]
    facts = {name: shortened(text, 300) for name, text in more.items()}
    return _card(title, data_facts(statistics, statistics.n_features) | facts, tables)


def _card(title: str, facts: dict[str, str], tables: list[Any]) -> str:
    return TEMPLATES.get_template("card.html").render(title=title, facts=facts, tables=tables)
