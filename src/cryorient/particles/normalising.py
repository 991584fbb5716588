"""Scale each image to one noise level, so that the units of a stack do not matter."""

import math

from cryorient.arrays import Array
from cryorient.compute.devices import CPU, Device
from cryorient.compute.lanes import kernel, load, spread, store, total
from cryorient.imaging import Grid
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.particles import Particles
from cryorient.particles.fourier import FourierReader


class NormalisingReader(FourierReader):
    """Reads spectra, each scaled so that on average |F|² equals `power` (shells,)."""

    def __init__(
        self, particles: Particles, grid: Grid, power: Array, radius: float = math.inf
    ) -> None:
        super().__init__(particles, grid, radius)
        self._whitening = 1 / self.disc.spread_shells(power)

    def read(self, rows: Array, device: Device = CPU, out: Array | None = None) -> FourierBatch:
        batch = super().read(rows, CPU, out)
        _normalise(batch.transforms, self._whitening)
        return batch.on(device)


@kernel
def _normalise(spectra: Array, whitening: Array) -> None:
    for n in range(len(spectra)):
        energy, weight = spread(0), spread(0)
        for tile in range(len(whitening)):
            real, imaginary = load(spectra, (n, tile, REAL)), load(spectra, (n, tile, IMAGINARY))
            factor = load(whitening, (tile,))
            energy += real * factor * real + imaginary * factor * imaginary
            weight += load(spectra, (n, tile, WEIGHT))
        scale = math.sqrt(total(weight) / total(energy)) if total(energy) > 0 else 0.0
        for tile in range(len(whitening)):
            for plane in (REAL, IMAGINARY):
                store(spectra, (n, tile, plane), load(spectra, (n, tile, plane)) * scale)
