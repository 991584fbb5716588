"""The report of `screen`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cryorient.report import plots
from cryorient.report.page import DOTS_PER_INCH, render
from cryorient.screening.data_set import Screened

CONTOUR_SIGMA = 4.0


def screening_report(
    rows: Sequence[Mapping[str, Any]], model: Mapping[str, Any], picture: str
) -> str:
    """Each data set's picture stays in its folder, so the page is small however many there are."""
    return render("screening.html", rows=rows, model=model, picture=picture, contour=CONTOUR_SIGMA)


def draw_overview(result: Screened, path: Path) -> None:
    """The FSC, and the map with its difference in three slices through the strongest peak."""
    figure = Figure(figsize=(plots.WIDTH_INCHES, 2.5))
    curves, halves = figure.add_axes((0.05, 0.2, 0.28, 0.7)), result.halves
    for name, curve, colour in (
        ("Unmasked", halves.unmasked_fsc, plots.GREY),
        ("Corrected", halves.fsc, plots.BLUE),
    ):
        curves.plot(curve.frequencies[1:], curve.values[1:], color=colour, label=name)
    curves.axvspan(0, 1 / result.aligned_resolution_angstrom, color="#f2f2f2", zorder=0)
    curves.axhline(0.143, color=plots.GREY, linewidth=0.6, linestyle=":")
    plots.resolution_axis(curves, curve.frequencies[-1])
    curves.set(ylim=(-0.1, 1.03), title="FSC")
    curves.legend(fontsize=8, loc="lower left")

    where, inside = result.peak.voxel[::-1], halves.mask.density > 0.5
    sigma = result.difference.density[tuple(where)] / result.peak.sigma if result.peak.sigma else 1
    low, high = np.quantile(result.sharpened.density[inside][::7], (0.01, 0.999))
    for axis, title in enumerate(("xy", "xz", "yz")):
        panel = figure.add_axes((0.35 + 0.215 * axis, 0.04, 0.21, 0.84))
        density, difference, mask = (
            own.take(where[axis], axis)
            for own in (result.sharpened.density, result.difference.density, inside)
        )
        panel.imshow(density, "gray", vmin=low, vmax=high, origin="lower")
        for sign, colour in ((1, "#19c83c"), (-1, "#ff3b30")):
            heights = sign * difference * mask / sigma
            if heights.max() > CONTOUR_SIGMA:
                panel.contour(heights, [CONTOUR_SIGMA], colors=colour, linewidths=1)
        panel.set(xticks=[], yticks=[], title=title)
    figure.savefig(path, format="png", dpi=DOTS_PER_INCH, pil_kwargs={"compress_level": 3})
