"""Particles in Fourier space, with their optics applied: what maps and estimators work on."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.compute.devices import CPU, Device
from cryorient.compute.lanes import WIDTH, kernel
from cryorient.compute.threads import pieces
from cryorient.imaging import Grid
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.particles.metadata import distinct_rows
from cryorient.particles.optics import OpticsGroup
from cryorient.particles.particles import Particles

PIXELS_IN_CACHE = 1 << 19


@dataclass(frozen=True)
class _Response:
    """An optics group at the samples of a disc; each array ends in an axis of samples."""

    group: OpticsGroup
    frequencies: Array  # magnified, in 1/Å
    even_phase: Array
    data_factor: Array
    weight_factor: Array


class FourierReader:
    """Reads particles as spectra: float32 arrays of shape (n, tiles, 3, 16) on a `FourierDisc`.

    For an image's transform F and its CTF c, the three planes are Re(c·F), Im(c·F) and c². Those
    are all that a least-squares map or a likelihood needs, and they mean the same whether the
    stack was raw, phase-flipped or premultiplied. Aberrations and MTF are corrected, the mean is
    removed, and unusable particles are all zeros. `read` is thread-safe.

    Attributes:
        magnifications: (groups, 2, 2); `group_index` (n,) picks each particle's.
        recorded: (groups, box // 2 + 1) the Fourier shells that hold data. Elsewhere c² is zero.
        unusable: (n,) which of the particles read so far could not be used.
    """

    def __init__(
        self, particles: Particles, grid: Grid | None = None, radius: float = math.inf
    ) -> None:
        self.particles = particles
        self.grid = grid or particles.grid
        self.disc = FourierDisc.of(self.grid.box, radius)
        self.unusable = np.zeros(len(particles), bool)
        (grids, grid_index), (groups, group_index) = particles.grids, particles.optics_groups
        first, self.group_index = distinct_rows([group_index, grid_index], len(particles))
        self._responses = [
            self._response(groups[group_index[row]], grids[grid_index[row]]) for row in first
        ]
        self.magnifications = np.array(
            [response.group.aberrations.magnification_matrix for response in self._responses]
        )
        self.recorded = np.array(
            [self.disc.shell_sums(r.weight_factor.reshape(-1, WIDTH)) > 0 for r in self._responses]
        )
        particles.read(np.arange(1), self.grid)  # settles what is cached, before threads share it

    def empty(self, count: int) -> Array:
        return np.empty((count, len(self.disc), 3, WIDTH), np.float32)

    def read(self, rows: Array, device: Device = CPU, out: Array | None = None) -> FourierBatch:
        """These rows, on a device. `out`, from `empty`, receives the transforms."""
        out = self.empty(len(rows)) if out is None else out
        for piece in pieces(len(rows), PIXELS_IN_CACHE // self.grid.box**2):
            self._read_piece(rows[piece], out[piece])
        groups = self.group_index[rows]
        facts = (rows, ~self.unusable[rows], groups, self.magnifications[groups])
        return FourierBatch(device.put(out), self.grid, self.disc, *facts)

    def report_unusable(self, fate: str) -> None:
        """List the unusable particles, and refuse a set that has nothing else."""
        self.particles.report_unusable(self.unusable, fate)

    def _read_piece(self, rows: Array, out: Array) -> None:
        batch = self.particles.read(rows, self.grid)
        transforms = fft.rfft2(batch.images).reshape(len(rows), -1)
        self.unusable[rows] = ~batch.usable
        out[~batch.usable] = 0
        for index in np.unique(self.group_index[rows]):
            response = self._responses[index]
            chosen = np.flatnonzero((self.group_index[rows] == index) & batch.usable)
            if batch.ctf is None:
                ctf = np.ones((len(chosen), len(response.even_phase)), np.float32)
            else:
                ctf = batch.ctf[chosen].evaluate(response.frequencies, response.even_phase)
            if response.group.premultiplied:
                still_to_apply = np.ones_like(ctf)
            else:
                still_to_apply = np.abs(ctf) if response.group.phase_flipped else ctf
            factors = (response.data_factor, response.weight_factor)
            _fill(out, chosen, transforms, self.disc.rfft_index, still_to_apply, ctf, *factors)

    def _response(self, group: OpticsGroup, stored_on: Grid) -> _Response:
        nominal = self.disc.flat.astype(float) / self.grid.side_angstrom
        frequencies = group.aberrations.magnification_matrix @ nominal
        radii = np.hypot(*nominal)
        recorded = radii < 0.5 / stored_on.pixel_size_angstrom
        weight = self.disc.counted.ravel() * (recorded | stored_on.matches(self.grid))
        correction = np.exp(-1j * group.aberrations.odd_phase(frequencies))
        correction *= np.interp(radii, *group.mtf_gain)
        return _Response(
            group,
            frequencies.astype(np.float32),
            group.aberrations.even_phase(frequencies).astype(np.float32),
            (weight * (radii > 0) * self.disc.centring * correction).astype(np.complex64),
            weight.astype(np.float32),
        )


@kernel
def _fill(
    out: Array,
    chosen: Array,
    transforms: Array,
    rfft_index: Array,
    still_to_apply: Array,
    ctf: Array,
    data_factor: Array,
    weight_factor: Array,
) -> None:
    for n in range(len(chosen)):
        image = chosen[n]
        for tile in range(out.shape[1]):
            for lane in range(WIDTH):
                sample = np.uint64(tile * WIDTH + lane)
                value = transforms[image, rfft_index[sample]] * data_factor[sample]
                out[image, tile, REAL, lane] = value.real * still_to_apply[n, sample]
                out[image, tile, IMAGINARY, lane] = value.imag * still_to_apply[n, sample]
                out[image, tile, WEIGHT, lane] = ctf[n, sample] ** 2 * weight_factor[sample]
