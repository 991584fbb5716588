"""Learn the noise and contrast of a data set from a sample of its particles."""

from collections.abc import Sequence

import numpy as np

from cryorient.alignment.model import ImageStatistics
from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map, pieces
from cryorient.geometry import Poses
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT
from cryorient.maps.projection import slices
from cryorient.particles.fourier import FourierReader

IMAGES_PER_TASK = 32
SMALLEST_CONTRAST_SD = 0.1
# No model explains an image fully; trusting one further would only make the search brittle.
SMALLEST_NOISE_SHARE = 0.02


def mean_power(reader: FourierReader, rows: Array) -> Array:
    """(shells,) the mean of |F|² over some images, each counted by its c²."""

    def sums(piece: slice) -> Array:
        spectra = reader.read(rows[piece]).transforms
        energy = spectra[:, :, REAL] ** 2 + spectra[:, :, IMAGINARY] ** 2
        return np.array([energy.sum(axis=0), spectra[:, :, WEIGHT].sum(axis=0)], float)

    energy, weight = np.sum(parallel_map(sums, pieces(len(rows), IMAGES_PER_TASK)), axis=0)
    return reader.disc.shell_ratio(energy, weight)


def image_statistics(
    reader: FourierReader,
    power: Array,
    samples: Sequence[tuple[Array, Poses, Array]],
) -> ImageStatistics:
    """Fit the statistics to images with known poses.

    Args:
        reader: normalises images to `power`.
        samples: rows, their poses, and the padded transform of a reference made without them.
    """
    disc = reader.disc
    whitening = 1 / disc.spread_shells(power)

    def fit(task: tuple[Array, Poses, Array]) -> tuple[Array, Array, Array, Array]:
        rows, poses, transform = task
        spectra = reader.read(rows).transforms
        planes = poses.rotations[:, :, :2] @ reader.magnifications[reader.group_index[rows]]
        signal = slices(transform, planes, disc.frequencies)
        signal *= disc.shift_factors(poses.origins_angstrom / reader.grid.side_angstrom)
        data, weight = spectra[:, :, REAL] + 1j * spectra[:, :, IMAGINARY], spectra[:, :, WEIGHT]
        match = ((data * signal.conj()).real * whitening).sum(axis=(1, 2))
        norm = (weight * np.abs(signal) ** 2 * whitening).sum(axis=(1, 2))
        contrast = match / np.maximum(norm, 1e-20)
        residual = np.abs(data - contrast[:, None, None] * weight * signal) ** 2
        return contrast, norm, residual.sum(axis=0), weight.sum(axis=0)

    tasks = [
        (rows[piece], poses[piece], transform)
        for rows, poses, transform in samples
        for piece in pieces(len(rows), IMAGES_PER_TASK)
    ]
    contrasts, norms, residuals, weights = zip(*parallel_map(fit, tasks), strict=True)
    contrast, norm, weight = np.concatenate(contrasts), np.concatenate(norms), np.sum(weights, 0)
    contrast, norm = contrast[norm > 0], norm[norm > 0]
    mean = float(np.average(contrast, weights=norm))
    # Each estimate of the contrast has a variance of about 1 / (2·norm) from noise alone.
    variance = np.average((contrast - mean) ** 2, weights=norm) - 0.5 / norm.mean()
    noise = np.maximum(disc.shell_ratio(np.sum(residuals, 0), weight), SMALLEST_NOISE_SHARE * power)
    return ImageStatistics(
        power=power,
        noise=noise,
        ctf_power=disc.shell_ratio(weight / len(norm), disc.counted),
        contrast_mean=mean,
        contrast_sd=float(np.sqrt(max(variance, (SMALLEST_CONTRAST_SD * mean) ** 2))),
    )
