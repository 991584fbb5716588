"""Phase flipping: multiply each image's transform by the sign of its CTF."""

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.compute.lanes import kernel
from cryorient.imaging import Grid
from cryorient.imaging.ctf import phase_terms
from cryorient.particles.batch import Batch
from cryorient.particles.table import ParticleTable


class PhaseFlipper:
    """Flips batches that were read on one grid. Flipped and premultiplied groups are left alone."""

    def __init__(self, particles: ParticleTable, grid: Grid) -> None:
        groups, self._group_index = particles.optics_groups
        pixel = grid.pixel_size_angstrom
        axes = fft.rfftfreq(grid.box, pixel), fft.fftfreq(grid.box, pixel)
        nominal = np.reshape(np.meshgrid(*axes), (2, -1))
        self._optics = {}
        for index, group in enumerate(groups):
            if not (group.phase_flipped or group.premultiplied):
                frequencies = group.aberrations.magnification_matrix @ nominal
                even_phase = group.aberrations.even_phase(frequencies)
                self._optics[index] = phase_terms(frequencies, even_phase)

    def __call__(self, batch: Batch) -> Array:
        """(n, box, box) flipped images."""
        if batch.ctf is None or not self._optics:
            return batch.images
        transforms = fft.rfft2(batch.images)
        flat, groups = transforms.reshape(len(transforms), -1), self._group_index[batch.rows]
        for index in self._optics.keys() & set(groups.tolist()):
            chosen = np.flatnonzero((groups == index) & batch.usable)
            ctf = batch.ctf[chosen].evaluate_terms(self._optics[index])
            _flip(flat.view(np.float32), chosen, ctf)
        return fft.irfft2(transforms, batch.images.shape[1:], overwrite_x=True)


@kernel
def _flip(transforms: Array, chosen: Array, ctf: Array) -> None:
    """`transforms` (n, 2·samples) has real and imaginary parts in turn; `ctf` is of the chosen."""
    for n in range(len(chosen)):
        parts = transforms[chosen[n]]
        for sample in range(ctf.shape[1]):
            sign = np.float32(-1 if ctf[n, sample] < 0 else 1)
            parts[2 * sample] *= sign
            parts[2 * sample + 1] *= sign
