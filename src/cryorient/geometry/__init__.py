"""Rotations, point groups and grids on SO(3), in the conventions of docs/inputs.md."""

from cryorient.geometry.grids import asymmetric_unit, healpix_views, psi_angles, so3_grid
from cryorient.geometry.point_groups import PointGroup, point_group
from cryorient.geometry.rotations import (
    Poses,
    euler_from_rotations,
    rotations_from_euler,
    rotations_from_views,
)

__all__ = [
    "PointGroup",
    "Poses",
    "asymmetric_unit",
    "euler_from_rotations",
    "healpix_views",
    "point_group",
    "psi_angles",
    "rotations_from_euler",
    "rotations_from_views",
    "so3_grid",
]
