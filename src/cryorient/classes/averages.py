"""Stage 6: averages of aligned images, weighted by the CTF.

An average is Σ c·F / (Σ c² + noise / signal). Alternate members go to two half sums, whose
agreement gives that ratio in each shell.
"""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.classes.kmeans import Assignment, class_sums
from cryorient.classes.neighbours import Neighbours
from cryorient.classes.whitening import Whitened
from cryorient.compute.cluster import map_shares
from cryorient.compute.lanes import kernel
from cryorient.compute.memory import require_memory
from cryorient.compute.progress import Advance, progress
from cryorient.compute.threads import parallel_map, pieces, split, thread_count
from cryorient.diffusion.vector import plane_transforms
from cryorient.imaging import Grid, distance_from_centre, resample, soft_edge
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT
from cryorient.particles import Particles
from cryorient.particles.fourier import FourierReader

# The largest boxes that are worked on. Alignment at low resolution leaves no finer detail.
CLASS_BOX, PER_IMAGE_BOX = 128, 96
IMAGES_PER_TASK, IMAGES_PER_SUM = 32, 512
AVERAGES_PER_FILTER = 256
MASK_EDGE = 0.07  # of the box


class _Averager:
    """Reads centred images times their CTF, on a working grid, and finishes their sums."""

    def __init__(
        self, particles: Particles, whitened: Whitened, origins: Array, largest_box: int
    ) -> None:
        self.grid = particles.grid.with_box(min(particles.grid.box, largest_box))
        self._reader = FourierReader(particles, self.grid)
        self._rows, self._levels, self._origins = whitened.rows, whitened.levels, origins
        disc = self._disc = self._reader.disc
        self.shells = self.grid.box // 2 + 1
        self._shell_of = np.minimum(np.rint(disc.radii.ravel()).astype(int), self.shells - 1)
        members = (self._shell_of[:, None] == np.arange(self.shells)) * (
            disc.counted.reshape(-1, 1) > 0
        )
        self._shell_mean = (members / np.maximum(members.sum(axis=0), 1)).astype(np.float32)

    def read(self, which: Array) -> tuple[Array, Array]:
        """Images (n, box, box), and the mean of c² in each shell (n, shells)."""
        spectra = self._reader.read(self._rows[which]).transforms
        values = (spectra[:, :, REAL] + 1j * spectra[:, :, IMAGINARY]) * self._disc.shift_factors(
            -self._origins[which]
        )
        values = values.reshape(len(which), -1) / self._levels[which, None]
        return self._disc.to_images(values), spectra[:, :, WEIGHT].reshape(
            len(which), -1
        ) @ self._shell_mean

    def finish(
        self, sums: Array, weights: Array, output: Grid, origins: Array | None = None
    ) -> Array:
        """From half sums (n, 2, box, box) and weights (n, 2, shells). `origins` are put back."""
        disc, box = self._disc, self.grid.box
        radius = distance_from_centre(box, 2) / box
        edge = ((box - 1) // 2 - 1) / box  # as far as `add_turned` reaches
        mask, rim = (
            soft_edge(radius, edge - MASK_EDGE, MASK_EDGE),
            (radius > edge - MASK_EDGE) & (radius <= edge),
        )

        def masked_transform(images: Array) -> Array:
            images = (images - images[..., rim].mean(axis=-1)[..., None, None]) * mask
            flat = fft.rfft2(images).reshape(*images.shape[:-2], -1)
            return flat[..., disc.rfft_index] * disc.centring.astype(np.complex64)

        first, second = masked_transform(sums).swapaxes(0, 1)
        first_weight, second_weight = weights.swapaxes(0, 1) + 1e-9
        total = first_weight + second_weight
        signal = ((first * second.conj()).real @ self._shell_mean).sum(axis=0) / (
            first_weight * second_weight
        ).sum(axis=0)
        power = (np.abs(first) ** 2 + np.abs(second) ** 2) @ self._shell_mean
        noise = (power - signal * (first_weight**2 + second_weight**2)).sum(axis=0) / total.sum(
            axis=0
        )
        signal = np.maximum(signal, 1e-6 * np.abs(noise) + 1e-30)
        gain = 1 / (total + np.maximum(noise / signal, 0.01))
        gain /= np.sinc(np.arange(self.shells) / box) ** 2  # undoes the blur of bilinear turning
        values = masked_transform(disc.to_images((first + second) * gain[:, self._shell_of]))
        if origins is not None:
            values *= disc.shift_factors(origins).reshape(values.shape)
        return resample(disc.to_images(values), self.grid, output).astype(np.float32)


def class_averages(
    particles: Particles, whitened: Whitened, origins: Array, assignment: Assignment, classes: int
) -> Array:
    """(classes, box, box) centred, on the particles' grid."""
    averager = _Averager(particles, whitened, origins, CLASS_BOX)
    order = np.argsort(assignment.label, kind="stable")
    target = np.empty(len(order), int)
    target[order] = 2 * assignment.label[order] + np.arange(len(order)) % 2
    transforms, box = (
        plane_transforms(assignment.mirror, assignment.angle_radians),
        averager.grid.box,
    )

    def sum_part(part: Array) -> tuple[Array, Array]:
        sums = np.zeros((2 * classes, box, box), np.float32)
        weights = np.zeros((2 * classes, averager.shells))
        for which in split(part, IMAGES_PER_TASK):
            images, own_weights = averager.read(which)
            add_turned(sums, target[which], images, np.arange(len(which)), transforms[which])
            weights += class_sums(own_weights, target[which], 2 * classes)
        return sums, weights

    def sum_share(share: Array, advance: Advance) -> tuple[Array, Array]:
        totals = (np.zeros(()), np.zeros(()))
        for batch in split(share, 4 * thread_count() * IMAGES_PER_SUM):
            totals = _summed([totals, *parallel_map(sum_part, split(batch, IMAGES_PER_SUM))])
            advance(len(batch))
        return totals

    sums, weights = _summed(map_shares("Averaging", sum_share, np.arange(len(order))))
    return averager.finish(
        sums.reshape(classes, 2, box, box), weights.reshape(classes, 2, -1), particles.grid
    )


def _summed(parts: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts)


def neighbour_averages(
    particles: Particles, whitened: Whitened, origins: Array, neighbours: Neighbours
) -> Iterator[Array]:
    """In batches, each image averaged with its neighbours, where that image shows its particle."""
    averager = _Averager(particles, whitened, origins, PER_IMAGE_BOX)
    n, box = len(whitened), averager.grid.box
    require_memory(4 * n * box**2, f"{particles.path}: averaging every image", "classify a subset")
    images, weights = (
        np.empty((n, box, box), np.float32),
        np.empty((n, averager.shells), np.float32),
    )

    def read(piece: slice) -> None:
        images[piece], weights[piece] = averager.read(np.arange(piece.start, piece.stop))

    def average(rows: Array) -> Array:
        index = np.hstack([rows[:, None], neighbours.index[rows]])
        mirror, angle = (
            np.pad(values[rows], ((0, 0), (1, 0)))
            for values in (neighbours.mirror, neighbours.angle_radians)
        )
        target = 2 * np.arange(len(rows))[:, None] + np.arange(index.shape[1]) % 2
        sums = np.zeros((2 * len(rows), box, box), np.float32)
        add_turned(
            sums,
            target.ravel(),
            images,
            index.ravel(),
            plane_transforms(mirror.ravel(), angle.ravel()),
        )
        totals = class_sums(weights[index.ravel()], target.ravel(), len(sums))
        return averager.finish(
            sums.reshape(-1, 2, box, box),
            totals.reshape(len(rows), 2, -1),
            particles.grid,
            origins[rows],
        )

    parallel_map(read, pieces(n, IMAGES_PER_TASK))
    batches = np.array_split(np.arange(n), max(n // AVERAGES_PER_FILTER, 1))
    with progress("Averaging every image", n) as advance:
        for group in pieces(len(batches), thread_count()):
            for averages in parallel_map(average, batches[group]):
                advance(len(averages))
                yield averages


@kernel
def add_turned(
    sums: Array, targets: Array, images: Array, sources: Array, transforms: Array
) -> None:
    """Add `images[sources[i]]`, under a 2×2 transform, to the inner disc of `sums[targets[i]]`."""
    middle = images.shape[1] // 2
    reach = (images.shape[1] - 1) // 2 - 1
    for i in range(len(targets)):
        out, image = sums[targets[i]], images[sources[i]]
        a, b = np.float32(transforms[i, 0, 0]), np.float32(transforms[i, 0, 1])
        c, d = np.float32(transforms[i, 1, 0]), np.float32(transforms[i, 1, 1])
        for y in range(-reach, reach + 1):
            half_width = int(np.sqrt(reach * reach - y * y))
            start_u, start_v = np.float32(c * y + middle), np.float32(d * y + middle)
            for x in range(-half_width, half_width + 1):
                u, v = start_u + a * np.float32(x), start_v + b * np.float32(x)
                column, row = np.uint32(u), np.uint32(v)
                fu, fv, one = u - np.float32(column), v - np.float32(row), np.uint32(1)
                upper = image[row, column] + fu * (image[row, column + one] - image[row, column])
                lower = image[row + one, column] + fu * (
                    image[row + one, column + one] - image[row + one, column]
                )
                out[np.uint32(y + middle), np.uint32(x + middle)] += upper + fv * (lower - upper)
