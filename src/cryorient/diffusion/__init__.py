"""Laplacian eigenmaps, diffusion maps and vector diffusion maps, for any graph or point cloud.

Belkin and Niyogi (2003); Coifman and Lafon (2006); Singer and Wu (2012); Fan and Zhao (2019).
docs/diffusion.md has the definitions and an example.
"""

from cryorient.diffusion.graph import Graph
from cryorient.diffusion.point_clouds import graph_from_points, tangent_bases
from cryorient.diffusion.scalar import DiffusionMap, LaplacianEigenmap
from cryorient.diffusion.vector import VectorDiffusionMap

__all__ = [
    "DiffusionMap",
    "Graph",
    "LaplacianEigenmap",
    "VectorDiffusionMap",
    "graph_from_points",
    "tangent_bases",
]
