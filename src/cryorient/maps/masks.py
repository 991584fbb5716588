"""Find the molecule in a map."""

import numpy as np
from scipy import ndimage

from cryorient.imaging import distance_from_centre, soft_edge
from cryorient.maps.volume import Map

WORKING_BOX = 64
BLUR_ANGSTROM = 4.0
THRESHOLD = 0.15
NOISE = 3.0
MARGIN_ANGSTROM = 4.0
EDGE_ANGSTROM = 10.0


def automatic_mask(density: Map) -> Map:
    """A soft mask around the dense parts of a map. It holds no detail finer than about 15 Å."""
    coarse = density.resampled(density.grid.with_box(min(density.grid.box, WORKING_BOX)))
    box, pixel = coarse.grid.box, coarse.pixel_size_angstrom
    blurred = ndimage.gaussian_filter(coarse.density, max(BLUR_ANGSTROM / pixel, 1))
    radius = distance_from_centre(box, 3) / box
    solvent = blurred[(radius > 0.42) & (radius < 0.5)]
    level = np.median(solvent)
    noise = 1.48 * np.median(np.abs(solvent - level))
    peak = np.quantile(blurred, 0.9995) - level
    dense = (blurred - level >= np.clip(NOISE * noise, THRESHOLD * peak, 0.5 * peak)) & (
        radius < 0.5
    )
    labels, _ = ndimage.label(dense)
    sizes = np.bincount(labels[dense], minlength=1)
    molecule = dense & (sizes >= 0.02 * sizes.max())[labels]  # specks of noise go
    if not molecule.any():
        molecule = radius < 0.4
    distance = ndimage.distance_transform_edt(~molecule, sampling=pixel).astype(np.float32)
    mask = soft_edge(distance, max(MARGIN_ANGSTROM, pixel), max(EDGE_ANGSTROM, 3 * pixel))
    return Map(
        Map(mask, pixel).resampled(density.grid).density.clip(0, 1), density.pixel_size_angstrom
    )
