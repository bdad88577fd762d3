"""The estimators by the names that the command line and job files use."""

import inspect
from typing import Any

import dask_lda
from dask_lda.errors import InputError

METHODS = {
    "lda": "LinearDiscriminantAnalysis",
    "qda": "QuadraticDiscriminantAnalysis",
    "kernel": "KernelDiscriminantAnalysis",
    "cv": "LinearDiscriminantAnalysisCV",
}


def make_estimator(method: str, **options: Any) -> Any:
    if method not in METHODS:
        raise InputError(f"the method is {method!r}, but must be one of {', '.join(map(repr, METHODS))}.")
    estimator_type = getattr(dask_lda, METHODS[method])
    known = inspect.signature(estimator_type).parameters
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"the method {method!r} has no option {unknown[0]!r}. It has: {', '.join(known)}.")
    estimator = estimator_type(**options)
    estimator._check_options()
    return estimator
