"""What every pose estimator offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from cryorient.arrays import Array, PathArg
from cryorient.errors import InputError
from cryorient.geometry import Poses
from cryorient.io.models import StoredModel, damaged_model, read_model, write_model
from cryorient.io.outputs import staged
from cryorient.particles import Particles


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
        write_model(path, StoredModel(self.method, *self.to_stored()))

    @classmethod
    def load(cls, path: PathArg) -> Self:
        return cls._read(path, cls.from_stored)

    @classmethod
    def _read(cls, path: PathArg, build: Callable[[Any, dict[str, Array]], Self]) -> Self:
        stored = read_model(Path(path))
        if stored.method != cls.method:
            raise InputError(f"{path}: is a {stored.method!r} model, not {cls.method!r}")
        try:
            return build(stored.settings, stored.arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_model(Path(path), error) from error
