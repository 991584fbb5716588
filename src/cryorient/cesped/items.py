"""The small parts of a data set's item. `default_collate` keeps these types for a batch.

A worker hands over each tensor in a shared file of its own, and for a batch's many small tensors
that takes as long as making the images. So these parts travel by value, and arrive as plain types.
"""

from typing import Any, NamedTuple

import numpy as np
import torch


class Labels(NamedTuple):
    rotation: torch.Tensor
    origin_angstrom: torch.Tensor
    confidence: torch.Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _list_of_tensors, ([tensor.numpy() for tensor in self],)


class Row(dict[str, Any]):
    def __copy__(self) -> "Row":
        return Row(self)

    def __reduce__(self) -> tuple[Any, ...]:
        values = [value.numpy() if torch.is_tensor(value) else value for value in self.values()]
        return _dict_of_tensors, (list(self), values)


def _list_of_tensors(values: list[Any]) -> list[Any]:
    return [torch.from_numpy(v) if isinstance(v, np.ndarray) else v for v in values]


def _dict_of_tensors(keys: list[str], values: list[Any]) -> dict[str, Any]:
    return dict(zip(keys, _list_of_tensors(values), strict=True))
