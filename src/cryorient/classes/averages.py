"""Averages of aligned images, weighted by the CTF.

An average is Σ c·F / (Σ c² + noise / signal). Alternate members go to two half sums, whose
agreement gives that ratio in each shell.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Self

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
from cryorient.imaging.disc import FourierDisc
from cryorient.particles import Particles
from cryorient.particles.fourier import FourierReader

# The largest boxes that are worked on. Alignment at low resolution leaves no finer detail.
CLASS_BOX, PER_IMAGE_BOX = 128, 96
IMAGES_PER_TASK, IMAGES_PER_SUM = 32, 512
AVERAGES_PER_FILTER = 256
MASK_EDGE = 0.07  # of the box
FINE_RINGS_WITHIN = 5.5  # Fourier pixels


class Averager:
    """Reads centred images times their CTF, on a working grid, and finishes their sums."""

    def __init__(
        self, particles: Particles, whitened: Whitened, origins: Array, largest_box: int
    ) -> None:
        self.grid = particles.grid.with_box(min(particles.grid.box, largest_box))
        self._reader = FourierReader(particles, self.grid)
        self._rows, self._levels, self._origins = whitened.rows, whitened.levels, origins
        disc = self._disc = self._reader.disc
        # Near the origin c² differs manyfold within a shell, so there each radius is a ring.
        radii = np.where(disc.radii < FINE_RINGS_WITHIN, disc.radii, disc.shells)
        self._ring_of = np.unique(radii, return_inverse=True)[1].reshape(radii.shape)
        members = self._ring_of.reshape(-1, 1) == np.arange(self._ring_of.max() + 1)
        members &= disc.counted.reshape(-1, 1) > 0
        self._ring_mean = (members / np.maximum(members.sum(axis=0), 1)).astype(np.float32)
        self._held: tuple[Array, Array] | None = None

    def in_memory(self) -> Self:
        """Read every image now, and keep them."""
        count, box = len(self._rows), self.grid.box
        images = np.empty((count, box, box), np.float32)
        weights = np.empty((count, self._ring_mean.shape[1]), np.float32)

        def read(which: Array) -> None:
            images[which], weights[which] = self.read(which)

        parallel_map(read, split(np.argsort(self._rows), IMAGES_PER_TASK))
        self._held = images, weights
        return self

    def read(self, which: Array | slice) -> tuple[Array, Array]:
        """Images (n, box, box), and the mean of c² in each ring (n, rings)."""
        if self._held:
            return self._held[0][which], self._held[1][which]
        batch = self._reader.read(self._rows[which])
        values = batch.values * self._disc.shift_factors(-self._origins[which])
        values = values.reshape(len(batch), -1) / self._levels[which, None]
        return self._disc.to_images(values), batch.weights.reshape(len(batch), -1) @ self._ring_mean

    def half_sums(
        self, assignment: Assignment, classes: int, halves: Array | None = None
    ) -> tuple[Array, Array]:
        """Sums (classes, 2, box, box) and weights (classes, 2, rings). Halves may alternate."""
        if halves is None:
            halves = np.argsort(np.argsort(assignment.label, kind="stable")) % 2
        target, box = 2 * assignment.label + halves, self.grid.box
        transforms = plane_transforms(assignment.mirror, assignment.angle_radians)

        def sum_part(part: Array) -> tuple[Array, Array]:
            sums = np.zeros((2 * classes, box, box), np.float32)
            weights = np.zeros((2 * classes, self._ring_mean.shape[1]))
            for which in split(part, IMAGES_PER_TASK):
                images, rings = self.read(which)
                add_turned(sums, target[which], images, np.arange(len(which)), transforms[which])
                weights += class_sums(rings, target[which], 2 * classes)
            return sums, weights

        def sum_share(share: Array, advance: Advance) -> tuple[Array, Array]:
            totals = (np.zeros(()), np.zeros(()))
            for batch in split(share, 4 * thread_count() * IMAGES_PER_SUM):
                totals = _summed([totals, *parallel_map(sum_part, split(batch, IMAGES_PER_SUM))])
                advance(len(batch))
            return totals

        title = None if self._held else "Averaging"
        sums, weights = _summed(map_shares(title, sum_share, np.arange(len(target))))
        return sums.reshape(classes, 2, box, box), weights.reshape(classes, 2, -1)

    def finish(
        self,
        sums: Array,
        weights: Array,
        output: Grid | None = None,
        origins: Array | None = None,
        radius: float = 0.5,
    ) -> Array:
        """Averages from `half_sums`, masked at a radius. `origins` are put back."""
        disc, box = self._disc, self.grid.box
        first, second = masked_transforms(disc, sums).swapaxes(0, 1)
        one, other = weights.swapaxes(0, 1).astype(np.float32) + 1e-9
        moments = np.array([one * other, one**2 + other**2, one + other]).sum(axis=1)
        products, squares, totals = disc.shell_sums(moments[:, self._ring_of]) + 1e-20
        signal = disc.shell_sums((first * second.conj()).real.sum(axis=0)) / products
        power = disc.shell_sums((np.abs(first) ** 2 + np.abs(second) ** 2).sum(axis=0))
        noise = (power - signal * squares) / totals
        signal = np.maximum(signal, 1e-6 * np.abs(noise) + 1e-30)
        ratio = np.maximum(noise / signal, 0.01).astype(np.float32)
        values = (first + second) / ((one + other)[:, self._ring_of] + ratio[disc.shells])
        values /= np.sinc(disc.radii / box) ** 2  # undoes the blur of bilinear interpolation
        values = masked_transforms(disc, disc.to_images(values.reshape(len(values), -1)), radius)
        if origins is not None:
            values *= disc.shift_factors(origins)
        images = disc.to_images(values.reshape(len(values), -1))
        return resample(images, self.grid, output or self.grid).astype(np.float32)


def masked_transforms(disc: FourierDisc, images: Array, radius: float = 0.5) -> Array:
    """(..., tiles, 16) of images that fade, around a radius, to the mean of that rim."""
    distance = distance_from_centre(disc.box, 2) / disc.box
    # `add_turned` reaches no farther than this.
    edge = min(radius + 0.7 * MASK_EDGE, ((disc.box - 1) // 2 - 1) / disc.box)
    rim = (distance > edge - MASK_EDGE) & (distance <= edge)
    images = images - images[..., rim].mean(axis=-1)[..., None, None]
    images *= soft_edge(distance, edge - MASK_EDGE, MASK_EDGE)
    flat = fft.rfft2(images).reshape(*images.shape[:-2], -1)
    values = flat[..., disc.rfft_index] * disc.centring.astype(np.complex64)
    return values.reshape(*values.shape[:-1], *disc.counted.shape)


def class_averages(
    particles: Particles, whitened: Whitened, origins: Array, assignment: Assignment, classes: int
) -> Array:
    """(classes, box, box) centred, on the particles' grid."""
    averager = Averager(particles, whitened, origins, CLASS_BOX)
    return averager.finish(*averager.half_sums(assignment, classes), particles.grid)


def _summed(parts: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts)


def neighbour_averages(
    particles: Particles, whitened: Whitened, origins: Array, neighbours: Neighbours
) -> Iterator[Array]:
    """In batches, each image averaged with its neighbours, where that image shows its particle."""
    averager = Averager(particles, whitened, origins, PER_IMAGE_BOX)
    n, box = len(whitened), averager.grid.box
    require_memory(4 * n * box**2, f"{particles.path}: averaging every image", "classify a subset")
    images, weights = averager.in_memory().read(slice(None))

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
