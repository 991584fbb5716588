"""From points near a manifold to a graph whose transforms approximate parallel transport."""

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.threads import pieces
from cryorient.diffusion.graph import Graph
from cryorient.diffusion.nearest import nearest_rows
from cryorient.errors import InputError

VALUES_PER_PIECE = 1 << 22
VARIANCE_IN_TANGENT_SPACE = 0.9


def tangent_bases(points: Array, index: Array, dimension: int | None = None) -> Array:
    """Orthonormal bases (n, p, d) of the tangent spaces, by PCA of each point's neighbours (n, k).

    By default d is the median number of directions that hold 90% of a neighbourhood's variance.
    """

    def local_pca(rows: slice) -> tuple[Array, Array]:
        _, singular, axes = np.linalg.svd(
            points[index[rows]] - points[rows, None], full_matrices=False
        )
        return singular**2, axes

    if dimension is None:
        variance = np.cumsum(local_pca(slice(None, None, len(points) // 500 + 1))[0], axis=1)
        dimension = (
            int(np.median((variance < VARIANCE_IN_TANGENT_SPACE * variance[:, -1:]).sum(axis=1)))
            + 1
        )
    if not 1 <= dimension <= (most := min(index.shape[1], points.shape[1])):
        raise InputError(f"the dimension must be from 1 to {most}, not {dimension}")
    parts = pieces(len(points), VALUES_PER_PIECE // (index.shape[1] * points.shape[1]))
    return np.concatenate(
        [local_pca(rows)[1][:, :dimension].transpose(0, 2, 1).copy() for rows in parts]
    )


def nearest_orthogonal(matrices: Array) -> Array:
    """The orthogonal matrices nearest to (..., d, d), by SVD."""
    left, _, right = np.linalg.svd(matrices)
    return left @ right


def graph_from_points(
    points: Array, n_neighbors: int, *, with_transforms: bool = False, dimension: int | None = None
) -> tuple[Graph, Array | None]:
    """The neighbour graph of points (n, p), and with transforms also their `tangent_bases`.

    An edge of length r weighs exp(−r²/ε), where ε is a third of the median squared distance to the
    farthest neighbour. Its transform is the orthogonal matrix nearest to B_iᵀ·B_j.
    """
    points = np.asarray(points, float)
    if points.ndim != 2 or not np.isfinite(points).all():
        raise InputError(f"points must be finite and of shape (n, p), not {points.shape}")
    index = nearest_rows(points, n_neighbors)
    squares = np.stack([((points[column] - points) ** 2).sum(axis=1) for column in index.T], axis=1)
    width = np.median(squares[:, -1]) / 3 or 1.0
    graph = Graph.from_neighbours(index, np.exp(-np.minimum(squares / width, 30)))
    if not with_transforms:
        return graph, None
    bases = tangent_bases(points, index, dimension)
    ends = (
        graph.edges[part].T for part in pieces(len(graph.edges), VALUES_PER_PIECE // bases[0].size)
    )
    transforms = [nearest_orthogonal(bases[i].transpose(0, 2, 1) @ bases[j]) for i, j in ends]
    return Graph(graph.nodes, graph.edges, graph.weights, np.concatenate(transforms)), bases
