"""The loss and the pose that a network's output gives.

An output is either matrices, (n, 3, 3) or (n, 9), or logits (n, 72·8^order) over `so3_grid(order)`.
Rotations are (n, 3, 3), and `operators` (g, 3, 3) are those of the point group.
"""

import math
from functools import cache

import torch
from torch import Tensor

from cryorient.errors import InputError
from cryorient.geometry import healpix_views, rotations_from_views
from cryorient.limits import MAX_GRID_ORDER

LABEL_SMOOTHING = 0.1
VIEWS_TO_COMPARE = 4
PEAK_DEGREES = 15.0
_ORDER_OF_CELLS = {72 * 8**order: order for order in range(MAX_GRID_ORDER + 1)}


def as_float(output: object) -> Tensor:
    """An output in full precision."""
    if not isinstance(output, Tensor):
        raise InputError(f"a network must give one tensor, not a {type(output).__name__}")
    return output.float()


def grid_order(output: Tensor) -> int | None:
    """The order of the grid that logits are over, or None for matrices."""
    shape = tuple(output.shape[1:])
    if shape in ((3, 3), (9,)):
        return None
    if len(shape) != 1 or shape[0] not in _ORDER_OF_CELLS:
        raise InputError(
            "a network must give each image a matrix, (3, 3) or (9,), or logits over an SO(3) "
            f"grid, (72·8^order,), not {shape}"
        )
    return _ORDER_OF_CELLS[shape[0]]


def pose_loss(output: Tensor, rotations: Tensor, operators: Tensor) -> Tensor:
    """(n,) losses. For matrices, the squared distance to the nearest symmetry mate.

    For logits, the cross-entropy with smoothed labels at the cells nearest to all the mates.
    """
    mates, order = operators @ rotations[:, None], grid_order(output)
    if order is None:
        return (output.reshape(-1, 1, 3, 3) - mates).square().sum(dim=(2, 3)).amin(dim=1)
    labelled = output.gather(1, nearest_cells(mates, order)).mean(dim=1)
    smoothed = (1 - LABEL_SMOOTHING) * labelled + LABEL_SMOOTHING * output.mean(dim=1)
    return output.logsumexp(dim=1) - smoothed


def nearest_cells(rotations: Tensor, order: int) -> Tensor:
    """For rotations (…, 3, 3), the numbers (…) of the nearest in the flattened `so3_grid`."""
    frames, psi_count = _frames(order, rotations.device), 6 * 2**order
    views = (rotations[..., 2] @ frames[..., 2].T).topk(VIEWS_TO_COMPARE).indices
    rest = frames[views].mT @ rotations[..., None, :, :]
    # The trace of Rz(ψ)ᵀ·rest is rest[2, 2] + a·cos ψ + b·sin ψ.
    a, b = rest[..., 0, 0] + rest[..., 1, 1], rest[..., 1, 0] - rest[..., 0, 1]
    step = 2 * math.pi / psi_count
    steps = (torch.atan2(b, a) / step).floor()
    psi = (steps + 0.5) * step
    best = (rest[..., 2, 2] + a * psi.cos() + b * psi.sin()).argmax(dim=-1, keepdim=True)
    return (views * psi_count + steps.long() % psi_count).gather(-1, best)[..., 0]


def likeliest_poses(output: Tensor, operators: Tensor) -> tuple[Tensor, Tensor]:
    """Rotations (n, 3, 3), and (n,) confidences, which are 1 for matrices.

    From logits, the answer is the mean of the cells within 15° of the likeliest. Its confidence is
    their probability, with that of the cells as near to its symmetry mates.
    """
    if (order := grid_order(output)) is None:
        return _nearest_rotation(output.reshape(-1, 3, 3)), output.new_ones(len(output))
    angle = math.radians(PEAK_DEGREES) + 1e-3  # some cells lie at just that distance
    within = len(operators) * output.shape[1] * (angle - math.sin(angle)) / math.pi
    count = min(2 * math.ceil(within), output.shape[1])
    probabilities, cells = output.softmax(dim=1).topk(count)
    rotations = _cell_rotations(cells, order)
    mates = operators @ rotations[:, :1]
    near = rotations.flatten(2) @ mates.flatten(2).mT > 1 + 2 * math.cos(angle)
    mean = torch.einsum("nk,nkij->nij", probabilities * near[..., 0], rotations)
    return _nearest_rotation(mean), (probabilities * near.any(dim=2)).sum(dim=1).clamp(max=1)


def errors_degrees(first: Tensor, second: Tensor, operators: Tensor) -> Tensor:
    """(n,) angles between rotations, to the nearest symmetry mate."""
    traces = ((first @ second.mT).flatten(1) @ operators.flatten(1).T).amax(dim=1)
    return ((traces - 1) / 2).clamp(-1, 1).acos().rad2deg()


@cache
def _frames(order: int, device: torch.device) -> Tensor:
    """(views, 3, 3) the grid's rotations at ψ = 0."""
    with torch.inference_mode(False):
        return torch.tensor(rotations_from_views(healpix_views(2**order))).float().to(device)


def _cell_rotations(cells: Tensor, order: int) -> Tensor:
    psi_count = 6 * 2**order
    x, y, z = _frames(order, cells.device)[cells // psi_count].unbind(dim=-1)
    psi = (cells[..., None] % psi_count + 0.5) * (2 * math.pi / psi_count)
    return torch.stack([x * psi.cos() + y * psi.sin(), y * psi.cos() - x * psi.sin(), z], dim=-1)


def _nearest_rotation(matrices: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrices.nan_to_num())
    left[..., 2] *= torch.linalg.det(left @ right)[..., None]
    return left @ right
