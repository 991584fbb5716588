"""The references of 2D classes: the maximisation step, in a steerable basis.

A reference is a sum of Fourier-Bessel functions that fit the particle's disc, so it needs no mask.
Its prior is a Gaussian whose covariance, in each angular order, is learnt from all the classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cryorient.alignment.junk import MEAN_SD, JunkModel
from cryorient.alignment.templates import Templates
from cryorient.arrays import Array
from cryorient.classes.kmeans import Assignment, class_sums
from cryorient.classes.steerable_pca import above_noise
from cryorient.compute.threads import joined
from cryorient.imaging.disc import IMAGINARY, REAL, FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.imaging.fourier_bessel import fourier_bessel_functions
from cryorient.imaging.steerable import SteerableBasis, as_pairs, in_blocks

# Of the best measured function's weight. Below it lie only bands that a filter has emptied.
LEAST_WEIGHT = 1e-4
MOST_COMPONENTS = 260  # the cost of a search grows with them, and the weaker ones add little


@dataclass(frozen=True, eq=False)
class MaskedBasis:
    """Functions inside a disc, in which the noise of an image with the mean CTF has variance 1.

    Attributes:
        radial: for each order, (samples, functions).
        weights: (tiles, 16) the images' mean c²/σ².
        ring_of_sample: (samples, rings) which samples share a radius.
    """

    disc: FourierDisc
    radial: dict[int, Array]
    weights: Array
    ring_of_sample: Array

    @classmethod
    def of(cls, disc: FourierDisc, radius: float, weights: Array) -> "MaskedBasis":
        """For a radius in fractions of the box."""
        functions = fourier_bessel_functions(disc, radius)
        grams = {
            m: np.linalg.eigh((1 if m else 2) * radial.T @ (weights.reshape(-1, 1) * radial))
            for m, radial in functions.items()
        }
        least = LEAST_WEIGHT * max(values[-1] for values, _ in grams.values())
        radial = {
            m: functions[m] @ (axes[:, values > least] / np.sqrt(values[values > least]))
            for m, (values, axes) in grams.items()
            if values[-1] > least
        }
        ring = np.unique(disc.radii.ravel().round(1), return_inverse=True)[1]
        members = (ring[:, None] == np.arange(ring.max() + 1)) & (disc.counted.reshape(-1, 1) == 1)
        return cls(disc, radial, weights, members[:, members.any(axis=0)].astype(np.float32))

    @cached_property
    def steerable(self) -> SteerableBasis:
        return SteerableBasis.from_radial(self.disc.frequencies, self.radial)

    def times(self, factors: Array) -> SteerableBasis:
        """With every function multiplied by factors (tiles, 16)."""
        radial = {m: functions * factors.reshape(-1, 1) for m, functions in self.radial.items()}
        return SteerableBasis.from_radial(self.disc.frequencies, radial)

    @cached_property
    def on_rings(self) -> dict[int, Array]:
        """For each order (rings, functions), whose square is the mean of |V|² around a ring."""
        sample = self.ring_of_sample.argmax(axis=0)
        return {m: f[sample] * (0.5**0.5 if m else 1) for m, f in self.radial.items()}

    def images(self, coefficients: Array, factors: Array) -> Array:
        """(n, ·, ·) on a box that just holds the band, filtered by factors (tiles, 16)."""
        disc, planes = self.disc, self.steerable.synthesise(coefficients)
        box = min(disc.box, 2 * int(disc.radii[disc.counted > 0].max()) + 8)
        values = ((planes[:, :, REAL] + 1j * planes[:, :, IMAGINARY]) * factors).reshape(
            len(planes), -1
        )
        return FourierDisc(box, disc.frequencies, disc.counted).to_images(values)

    def by_order(self, coefficients: Array) -> dict[int, Array]:
        layout = self.steerable.layout
        blocks = np.split(coefficients, layout.starts[1:-1], axis=-1)
        return dict(zip(layout.orders.tolist(), blocks, strict=True))

    def sums(self, batch: FourierBatch, fits: "Fits", count: int) -> "ClassSums":
        """Of weighted images, each brought onto its own of so many references."""
        label, squares = fits.assignment.label, fits.scales.astype(np.float32) ** 2
        members = (label == np.arange(count)[:, None]) * squares
        rings = members @ batch.weights.reshape(len(batch), -1) @ self.ring_of_sample
        return ClassSums(self.data_sums(batch, fits, label, count), rings, members.sum(axis=1))

    def data_sums(self, batch: FourierBatch, fits: "Fits", label: Array, count: int) -> Array:
        """(count, coefficients) Σ a·c·F/σ² of the aligned images with each label."""
        aligned = self.steerable.layout.turned(
            self.steerable.expand(batch.transforms, fits.origins),
            fits.assignment.mirror,
            fits.assignment.angle_radians,
        )
        return class_sums(fits.scales[:, None].astype(np.float32) * aligned, label, count)


@dataclass(frozen=True)
class Fits:
    """How each image matches its class.

    Attributes:
        origins: (n, 2) in fractions of the box.
        scales: (n,) the scale factors, about 1.
    """

    assignment: Assignment
    origins: Array
    scales: Array

    @property
    def classes(self) -> Array:
        """(n,) 2·k for reference k, and 2·k + 1 for its mirror image."""
        return 2 * self.assignment.label + self.assignment.mirror

    @classmethod
    def concatenate(cls, parts: Sequence["Fits"]) -> "Fits":
        *assignment, origins, scales = joined(
            (*vars(part.assignment).values(), part.origins, part.scales) for part in parts
        )
        return cls(Assignment(*assignment), origins, scales)

    def __getitem__(self, rows: Array | slice) -> "Fits":
        return Fits(self.assignment[rows], self.origins[rows], self.scales[rows])

    def __setitem__(self, rows: Array | slice, new: "Fits") -> None:
        self.assignment[rows], self.origins[rows] = new.assignment, new.origins
        self.scales[rows] = new.scales


@dataclass(frozen=True)
class ClassSums:
    """For each class, over its aligned members of scale factor a.

    Attributes:
        data: (classes, coefficients) Σ a·c·F/σ².
        ring_weights: (classes, rings) Σ a²·c²/σ².
        sizes: (classes,) Σ a².
    """

    data: Array
    ring_weights: Array
    sizes: Array

    def __getitem__(self, classes: Array) -> "ClassSums":
        return ClassSums(self.data[classes], self.ring_weights[classes], self.sizes[classes])

    @classmethod
    def total(cls, parts: Sequence["ClassSums"]) -> "ClassSums":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.sum(column, axis=0) for column in columns))


@dataclass(frozen=True, eq=False)
class ReferencePrior:
    """The components in which the classes stand above their noise.

    Attributes:
        axes: for each order, (functions of `whole`, components).
        variance: (components,) of the references, in each real or imaginary part.
    """

    whole: MaskedBasis
    basis: MaskedBasis
    axes: dict[int, Array]
    variance: Array

    @classmethod
    def of(cls, whole: MaskedBasis, sums: ClassSums) -> "ReferencePrior":
        filled = sums.sizes > 0
        # Noise has a variance of 1 in these, and a reference one of about the classes' mean size.
        scaled = sums.data[filled] / np.sqrt(sums.sizes[filled, None])
        found = []
        for m, block in whole.by_order(scaled).items():
            count = len(block) * (2 if m else 1)
            values, axes = above_noise((block.T @ block.conj()).real / count, count)
            found += [(value, m, axis) for value, axis in zip(values, axes.T, strict=True)]
        found = sorted(found, key=lambda component: -component[0])[:MOST_COMPONENTS]
        found = found or [(1e-6, 0, np.eye(whole.radial[0].shape[1])[0])]
        axes_of = {
            m: np.array([axis for _, order, axis in found if order == m], np.float32).T
            for m in {m for _, m, _ in found}
        }
        basis = replace(whole, radial={m: whole.radial[m] @ axes for m, axes in axes_of.items()})
        orders = basis.steerable.layout.orders
        variance = [value for m in orders for value, order, _ in found if order == m]
        return cls(whole, basis, axes_of, np.array(variance) / sums.sizes[filled].mean())

    @cached_property
    def component_power(self) -> Array:
        """(rings, components) the mean of |V|² around each ring, for a unit of each."""
        return np.hstack([self.basis.on_rings[m] ** 2 for m in self.basis.steerable.layout.orders])

    def references(self, sums: ClassSums) -> "References":
        """The posterior means."""
        blocks, orders = self.whole.by_order(sums.data), self.basis.steerable.layout.orders
        data = np.hstack([blocks[m] @ self.axes[m] for m in orders])
        precision = 2 * sums.ring_weights @ self.component_power + 1 / self.variance
        return References(self, (data / precision).astype(np.complex64), sums.sizes)


@dataclass(frozen=True, eq=False)
class References:
    """Coefficients (classes, components), and the weight of images (classes,) behind each."""

    prior: ReferencePrior
    coefficients: Array
    sizes: Array

    def __len__(self) -> int:
        return len(self.coefficients)

    @cached_property
    def templates(self) -> Templates:
        basis = self.prior.basis
        blocks = basis.by_order(self.coefficients)
        ring_power = sum(np.abs(basis.on_rings[m] @ block.T) ** 2 for m, block in blocks.items())
        return Templates(
            basis.steerable,
            in_blocks(self.coefficients),
            basis.ring_of_sample,
            np.asarray(ring_power, np.float32),
            self.prior.component_power.astype(np.float32),
        )

    @cached_property
    def junk(self) -> JunkModel:
        """Random blobs with the moments of these references."""
        is_round = self.templates.basis.layout.order_of == 0
        mean = np.average(self.coefficients.real, 0, self.sizes) * is_round
        power = np.average(np.abs(self.coefficients) ** 2, 0, self.sizes)
        real = np.where(is_round, (power - mean**2).clip(0) + (MEAN_SD * mean) ** 2, power / 2)
        moments = np.array([[mean, 0 * mean], [real, real * ~is_round]], np.float32)
        return JunkModel(self.templates, *moments.swapaxes(1, 2))

    def variation_evidence(self, batch: FourierBatch, fits: Fits, fractions: Array) -> Array:
        """(n, fractions) what each image gains in log likelihood if it may differ from its class.

        The difference is Gaussian, with these fractions of the variance of all the references.
        """
        templates, (label, mirror, angle) = self.templates, vars(fits.assignment).values()
        matches = templates.basis.expand(batch.transforms, fits.origins)
        matches = templates.basis.layout.turned(matches, mirror, angle)
        norms = templates.ring_weights(batch.transforms) @ templates.component_power
        excess = matches - 2 * fits.scales[:, None] * self.coefficients[label] * norms
        squares, norms = as_pairs(excess) ** 2, norms[..., None]
        gains = []
        for variance in np.multiply.outer(fractions, self.junk.variance).astype(np.float32):
            widening = 1 + 2 * variance * norms
            gains.append((squares * variance / widening - np.log(widening)).sum(axis=(1, 2)) / 2)
        return np.transpose(gains)
