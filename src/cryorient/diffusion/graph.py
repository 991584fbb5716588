"""A weighted graph with an orthogonal transform on each edge."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cryorient.arrays import Array
from cryorient.errors import InputError


@dataclass(frozen=True)
class Graph:
    """An undirected graph on `nodes` nodes. List each edge once, in either direction.

    Attributes:
        edges: (e, 2) pairs (i, j).
        weights: (e,) positive.
        transforms: (e, d, d) orthogonal O_ij, which take vectors at j to vectors at i; or None.
    """

    nodes: int
    edges: Array
    weights: Array
    transforms: Array | None = None

    def __post_init__(self) -> None:
        count, transforms = len(self.weights), self.transforms
        if self.edges.shape != (count, 2) or self.weights.shape != (count,):
            raise InputError(
                f"edges and weights must have shapes (e, 2) and (e,), "
                f"not {self.edges.shape} and {self.weights.shape}"
            )
        if not count or self.edges.min() < 0 or self.edges.max() >= self.nodes:
            raise InputError(f"there must be edges, between nodes 0 to {self.nodes - 1}")
        if not (np.isfinite(self.weights) & (self.weights > 0)).all():
            raise InputError("weights must be positive and finite")
        if not (degrees := self.degrees()).all():
            raise InputError(f"node {degrees.argmin()} has no edge")
        if transforms is not None:
            if transforms.shape != (count, *transforms.shape[-1:] * 2):
                raise InputError(
                    f"transforms must have shape ({count}, d, d), not {transforms.shape}"
                )
            error = np.einsum("eij,ekj->eik", transforms, transforms) - np.eye(transforms.shape[1])
            if not np.abs(error).max() < 1e-3:
                raise InputError("transforms must be orthogonal")

    @classmethod
    def from_neighbours(
        cls, index: Array, weights: Array | None = None, transforms: Array | None = None
    ) -> "Graph":
        """From each node's neighbours (n, k), with weights (n, k) and transforms (n, k, d, d).

        Where two nodes list each other, the first listing counts.
        """
        nodes = len(index)
        i, j = np.repeat(np.arange(nodes), index.shape[1]), index.ravel()
        _, kept = np.unique(np.minimum(i, j) * nodes + np.maximum(i, j), return_index=True)
        return cls(
            nodes,
            np.stack([i[kept], j[kept]], axis=1),
            np.ones(len(kept)) if weights is None else weights.ravel()[kept],
            None if transforms is None else transforms.reshape(-1, *transforms.shape[2:])[kept],
        )

    def degrees(self, weights: Array | None = None) -> Array:
        """(n,) the sum of the weights, or of others (e,), at each node."""
        weights = self.weights if weights is None else weights
        return np.bincount(self.edges.ravel(), np.repeat(weights, 2), self.nodes)

    def normalised(self, alpha: float) -> "NormalisedGraph":
        """S = D^(−1/2)·W·D^(−1/2), after w_ij is divided by (deg i·deg j)^alpha."""
        weights = self.weights / self.degrees()[self.edges].prod(axis=1) ** alpha
        degrees = self.degrees(weights)
        weights = weights / np.sqrt(degrees[self.edges].prod(axis=1))
        rows, columns = self.edges.T.ravel(), self.edges[:, ::-1].T.ravel()
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(self.nodes + 1))
        return NormalisedGraph(degrees, weights.astype(np.float32), order, columns[order], starts)


@dataclass(frozen=True)
class NormalisedGraph:
    """The scalar part of S, laid out so that any transforms can be put on its edges."""

    degrees: Array
    weights: Array
    order: Array
    columns: Array
    starts: Array

    def matrix(self, transforms: Array | None = None) -> sparse.bsr_array:
        """The symmetric matrix with blocks s_ij·O_ij. Its eigenvalues lie in [−1, 1]."""
        blocks = self.weights[:, None, None] * (
            1 if transforms is None else transforms.astype(np.float32)
        )
        both_ways = np.concatenate([blocks, blocks.transpose(0, 2, 1)]).take(self.order, axis=0)
        size = len(self.degrees) * blocks.shape[1]
        return sparse.bsr_array((both_ways, self.columns, self.starts), (size, size))
