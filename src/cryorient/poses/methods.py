"""The estimators that `--method` can name."""

from pathlib import Path

from cryorient.arrays import PathArg
from cryorient.errors import InputError
from cryorient.poses.estimator import read_model_header
from cryorient.poses.likelihood import LikelihoodEstimator

METHODS = {LikelihoodEstimator.method: LikelihoodEstimator}


def estimator_class(method: str) -> type[LikelihoodEstimator]:
    if method not in METHODS:
        raise InputError(f"--method must be one of {', '.join(METHODS)}, not {method!r}")
    return METHODS[method]


def load_estimator(path: PathArg) -> LikelihoodEstimator:
    """Load a model that `train` wrote, whatever its method."""
    method = read_model_header(Path(path))["method"]
    if method not in METHODS:
        raise InputError(f"{path}: is a {method!r} model, which needs a newer cryorient")
    return METHODS[method].load(path)
