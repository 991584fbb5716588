"""The report of `classify`."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cryorient.arrays import Array
from cryorient.classes.classification import Classification
from cryorient.imaging import resample
from cryorient.report import plots
from cryorient.report.page import render

TILE_BOX = 128  # the averages hold no finer detail, and a page of 1,000 stays small


def classification_report(
    result: Classification,
    angles_degrees: Mapping[str, Array],
    symmetry: str | None,
    folder: Path = Path(),
) -> str:
    """`angles_degrees` names sets of viewing angles between neighbours, if poses are known.

    `folder` holds the outputs, and goes into the `select` command that the page offers.
    """
    grid, folder = result.particles.grid, folder.absolute()
    averages = resample(result.averages, grid, grid.with_box(min(grid.box, TILE_BOX)))
    figures = (result.class_sizes, result.class_resolutions_angstrom, result.class_quality)
    paths = [str(folder / "particles.star"), "-o", str(folder / "selected.star")]
    bar_angstrom = plots.scale_bar_angstrom(grid)
    return render(
        "classes.html",
        name=result.particles.path.name,
        result=result.to_dict(),
        grid=grid,
        left_out=len(result.particles) - len(result.whitened),
        tiles=list(zip(averages, *figures, strict=True)),
        command=shlex.join(["cryorient", "select", *paths]),
        bar_angstrom=bar_angstrom,
        bar_percent=100 * bar_angstrom / grid.side_angstrom,
        overview=plots.scores_and_spectrum(result.particle_scores, result.eigenvalues),
        angles=plots.neighbour_angles(angles_degrees) if angles_degrees else None,
        fractions={
            name: [np.mean(angles < limit) for limit in (10, 18.2)]
            for name, angles in angles_degrees.items()
        },
        symmetry=symmetry,
    )
