"""Find the rows of a table that show one molecule: the same image, or two picks of one spot."""

from collections.abc import Iterator

import numpy as np

from cryorient.arrays import Array
from cryorient.limits import MAX_MAGNITUDE
from cryorient.particles.coordinates import (
    COORDINATES,
    MICROGRAPH,
    coordinate_units_angstrom,
    micrograph_index,
)
from cryorient.particles.metadata import distinct_rows
from cryorient.particles.table import ParticleTable

# Of the box's side. A box is 1.5 to 3 diameters wide, so molecules that touch are farther apart.
SAME_MOLECULE = 1 / 8
# In the area of a box. Tight packing gives 3; beyond this, one name stands for many micrographs.
MOST_PICKS = 16


def find_molecules(table: ParticleTable) -> Array:
    """(n,) for each row, the first row that shows the same molecule."""
    rows, first = np.arange(len(table)), _first_alike(image_keys(table))
    if not all(label in table.table.column_names for label in (MICROGRAPH, *COORDINATES)):
        return first
    links = [np.array([rows, first]), *_nearby_picks(table, rows[first == rows])]
    return _first_alike(_components(np.concatenate(links, axis=1), len(table)))


def image_keys(table: ParticleTable) -> Array:
    """(n,) numbers that are equal for rows that name one image."""
    names = table.names
    return names.stack_index * (names.number.max() + 1) + names.number


def _nearby_picks(table: ParticleTable, rows: Array) -> Iterator[Array]:
    """Pairs (2, pairs) of these rows that lie close, as picked or once origins centre them."""
    picks = np.array([table.metadata.numbers(label)[rows] for label in COORDINATES]).T
    known = (np.abs(picks) < MAX_MAGNITUDE).all(axis=1) & (picks > 0).any(axis=1)
    rows, picks = rows[known], picks[known]
    if (picks == picks[:1]).all():  # placeholders
        return
    micrograph = micrograph_index(table.metadata)[rows]
    spots, spot = distinct_rows([micrograph, *picks.T], len(rows))
    yield np.array([rows, rows[spots[spot]]])

    rows, picks, micrograph = rows[spots], picks[spots], micrograph[spots]
    side = _side_angstrom(table)
    picks *= coordinate_units_angstrom(table, rows, picks, micrograph)[rows, None] / side
    real = np.bincount(micrograph)[micrograph] <= MOST_PICKS * np.prod(np.ptp(picks, axis=0) + 1)
    rows, picks, micrograph = rows[real], picks[real], micrograph[real]
    yield rows[_close_pairs(picks / SAME_MOLECULE, micrograph)]
    if table.has_origins:
        centres = picks - table.origins_angstrom()[rows] / side
        yield rows[_close_pairs(centres / SAME_MOLECULE, micrograph)]


def _side_angstrom(table: ParticleTable) -> float:
    boxes = table.metadata.numbers("rlnImageSize", 0)
    if (boxes > 0).all():
        return float((boxes * table.pixel_sizes_angstrom).min())
    return min(grid.side_angstrom for grid in table.grids[0])


def _close_pairs(places: Array, micrograph: Array) -> Array:
    """(2, pairs) that join all of the (n, 2) places that are within 1 in one micrograph."""
    from scipy.spatial import KDTree  # slow to import

    tree = KDTree(np.c_[places, 2 * micrograph], balanced_tree=False, compact_nodes=False)
    return tree.query_pairs(1, output_type="ndarray").T


def _components(links: Array, count: int) -> Array:
    from scipy.sparse import coo_array, csgraph  # slow to import

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _first_alike(keys: Array) -> Array:
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    return first[index]
