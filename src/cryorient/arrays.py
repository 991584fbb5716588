"""Type aliases. Docstrings give each array's shape and unit."""

from os import PathLike
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
PathArg: TypeAlias = str | PathLike[str]
