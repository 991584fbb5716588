"""Phase flipping: multiply each image's transform by the sign of its CTF."""

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.imaging import Grid
from cryorient.particles.particles import Batch, Particles


class PhaseFlipper:
    """Flips batches that were read on one grid. Flipped and premultiplied groups are left alone."""

    def __init__(self, particles: Particles, grid: Grid) -> None:
        groups, self._group_index = particles.optics_groups
        pixel = grid.pixel_size_angstrom
        axes = fft.rfftfreq(grid.box, pixel), fft.fftfreq(grid.box, pixel)
        nominal = np.reshape(np.meshgrid(*axes), (2, -1))
        self._optics = {}
        for index, group in enumerate(groups):
            if not (group.phase_flipped or group.premultiplied):
                frequencies = group.aberrations.magnification_matrix @ nominal
                even_phase = group.aberrations.even_phase(frequencies)
                self._optics[index] = frequencies.astype(np.float32), even_phase.astype(np.float32)

    def __call__(self, batch: Batch) -> Array:
        """(n, box, box) flipped images."""
        if batch.ctf is None or not self._optics:
            return batch.images
        transforms = fft.rfft2(batch.images)
        flat, groups = transforms.reshape(len(transforms), -1), self._group_index[batch.rows]
        for index in self._optics.keys() & set(groups.tolist()):
            chosen = (groups == index) & batch.usable
            rows = slice(None) if chosen.all() else chosen  # a slice spares two copies
            ctf = batch.ctf[rows].evaluate(*self._optics[index])
            flat[rows] *= np.copysign(np.float32(1), ctf, out=ctf)
        return fft.irfft2(transforms, batch.images.shape[1:], overwrite_x=True)
