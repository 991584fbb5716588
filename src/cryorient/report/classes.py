"""The report of `classify`."""

from collections.abc import Mapping

import numpy as np

from cryorient.arrays import Array
from cryorient.classes.classification import Classification
from cryorient.report import plots
from cryorient.report.page import render

MOST_SHOWN = 120


def classification_report(
    result: Classification, angles_degrees: Mapping[str, Array], symmetry: str | None
) -> str:
    """`angles_degrees` names sets of viewing angles between neighbours, if poses are known."""
    grid = result.particles.grid
    tiles = zip(
        result.averages[:MOST_SHOWN], result.class_sizes, result.class_quality, strict=False
    )
    bar_angstrom = plots.scale_bar_angstrom(grid)
    return render(
        "classes.html",
        name=result.particles.path.name,
        result=result.to_dict(),
        grid=grid,
        left_out=len(result.particles) - len(result.whitened),
        tiles=list(tiles),
        bar_angstrom=bar_angstrom,
        bar_percent=100 * bar_angstrom / grid.side_angstrom,
        overview=plots.quality_and_spectrum(result.quality, result.eigenvalues),
        angles=plots.neighbour_angles(angles_degrees) if angles_degrees else None,
        shares={
            name: [np.mean(angles < limit) for limit in (10, 18.2)]
            for name, angles in angles_degrees.items()
        },
        symmetry=symmetry,
    )
