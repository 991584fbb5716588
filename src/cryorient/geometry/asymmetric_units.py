"""The asymmetric units in which RELION samples viewing directions.

Its local search compares directions up to symmetry, but keeps psi. So it finds a pose again only
if that is the symmetry mate among its directions, which it lists in `*_sampling.star`.
"""

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry.grids import healpix_views
from cryorient.geometry.point_groups import PointGroup, point_group

# The symmetry axes at the corners of each unit, a spherical triangle.
_CORNERS = {
    "T": ((0, 0, 1), (-(6**0.5), 2**0.5, 1), (0, 8**0.5, -1)),
    "O": ((0, 0, 1), (1, 1, 1), (-1, 1, 1)),
}
# An icosahedral unit is mostly edge, and RELION drops each direction that lies near the mate of
# another. These remain at its order 3, as pixels of `healpix_views(8)`. Taking the mate nearest to
# one of them halves the poses that its search loses, compared with the exact triangle.
_ICOSAHEDRAL_PIXELS = {
    "I": [0, 1, 4, 5, 6, 7, 12, 13, 14, 17, 24],
    "I1": [255, 319, 351, 382, 383, 415, 416, 447, 479, 480, 511, 544],
    "I3": [7, 17, 30, 31, 48, 49, 70, 71, 96, 97, 127, 160],
    "I4": [190, 192, 222, 223, 224, 225, 226, 255, 256, 257, 288],
}
_ICOSAHEDRAL_PIXELS["I2"] = _ICOSAHEDRAL_PIXELS["I"]


def into_relion_unit(rotations: Array, group: PointGroup) -> Array:
    """Of each of rotations (n, 3, 3), the symmetry mate whose view is in RELION's unit.

    A group that is not on the axes of its name has no such unit, and its rotations are unchanged.
    """
    if len(group) == 1 or not group.has_operators_of(point_group(group.name)):
        return rotations
    if pixels := _ICOSAHEDRAL_PIXELS.get(group.name):
        vectors, decisive = healpix_views(8)[pixels], np.max  # the nearest direction
    else:
        vectors, decisive = _wall_normals(group), np.min  # the nearest wall
    views = np.ascontiguousarray(rotations[:, :, 2].T)
    highest, best = np.full(len(rotations), -np.inf), np.zeros(len(rotations), int)
    for number, operator in enumerate(group.operators):
        score = decisive(vectors @ operator @ views, axis=0)
        best[score > highest] = number
        np.fmax(highest, score, out=highest)
    return group.operators[best] @ rotations


def _wall_normals(group: PointGroup) -> Array:
    """(walls, 3) the inward normals of the planes that bound the unit."""
    if group.name in _CORNERS:
        return np.linalg.inv(_CORNERS[group.name]).T
    # A wedge of rot, centred on 0° for Cn. For Dn it is centred on 90°, and above the equator.
    is_dihedral = group.name[0] == "D"
    fold = len(group) // (1 + is_dihedral)
    azimuths = np.pi / 2 * is_dihedral + np.array([1, -1]) * (np.pi / 2 - np.pi / fold)
    wedge = [(np.cos(angle), np.sin(angle), 0) for angle in azimuths] if fold > 1 else []
    return np.array(wedge + [(0, 0, 1)] * is_dihedral)
