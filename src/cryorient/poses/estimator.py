"""What every pose estimator offers, and the file that it is stored in.

A model is one safetensors file: arrays, and JSON in its header. Loading one runs no code.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import safetensors
import safetensors.numpy

from cryorient.arrays import Array, PathArg
from cryorient.errors import InputError
from cryorient.geometry import Poses
from cryorient.io.outputs import staged
from cryorient.particles import Particles

FORMAT_VERSION = 1


@runtime_checkable
class PoseModel(Protocol):
    """The constructor stores settings, `fit` learns from poses, and `predict` reads none."""

    def fit(self, particles: Particles) -> Self: ...

    def predict(self, particles: Particles) -> Poses: ...


@runtime_checkable
class Estimator(PoseModel, Protocol):
    """A `PoseModel` that can also be stored."""

    def save(self, path: PathArg, *, overwrite: bool = False) -> None: ...

    @classmethod
    def load(cls, path: PathArg) -> Self: ...


class StoredEstimator(ABC):
    """Gives `save` and `load` to an estimator that can state itself as settings and arrays."""

    method: ClassVar[str]

    @abstractmethod
    def to_stored(self) -> tuple[dict[str, Any], dict[str, Array]]: ...

    @classmethod
    @abstractmethod
    def from_stored(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self: ...

    def save(self, path: PathArg, *, overwrite: bool = False) -> None:
        with staged([path], overwrite=overwrite) as (draft,):
            self.write(draft)

    def write(self, path: Path) -> None:
        """Write straight to a path. `save` is the safe way."""
        settings, arrays = self.to_stored()
        header = {"format_version": FORMAT_VERSION, "method": self.method, "settings": settings}
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        path.write_bytes(safetensors.numpy.save(arrays, {"cryorient": json.dumps(header)}))

    @classmethod
    def load(cls, path: PathArg) -> Self:
        return cls._read(path, cls.from_stored)

    @classmethod
    def _read(cls, path: PathArg, build: Callable[[Any, dict[str, Array]], Self]) -> Self:
        header = read_model_header(Path(path))
        if header["method"] != cls.method:
            raise InputError(f"{path}: is a {header['method']!r} model, not {cls.method!r}")
        try:
            return build(header["settings"], safetensors.numpy.load_file(path))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(f"{path}: is a damaged model: {error!r}") from error


def read_model_header(path: Path) -> dict[str, Any]:
    """A model's `format_version`, `method` and `settings`."""
    if not path.is_file():
        raise InputError(f"{path}: {'is not a file' if path.exists() else 'no such file'}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["cryorient"])
        version, header["method"] = int(header["format_version"]), str(header["method"])
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: is not a model from `cryorient train`, or is damaged") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}, which needs a newer cryorient")
    return header
