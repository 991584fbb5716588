"""The whole of class averaging, from particles to neighbours and ranked classes."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from cryorient.arrays import Array
from cryorient.classes.averages import class_averages, neighbour_averages
from cryorient.classes.centring import centre
from cryorient.classes.kmeans import Assignment, kmeans, spread_seeds
from cryorient.classes.neighbours import (
    Neighbours,
    diffusion_neighbours,
    invariant_neighbours,
    neighbour_means,
    triplet_consistency,
)
from cryorient.classes.steerable_pca import Components, steerable_pca, structure_found
from cryorient.classes.whitening import Whitened, whiten
from cryorient.errors import InputError
from cryorient.limits import MAX_CLASSES, MAX_NEIGHBOURS, MIN_IMAGES_TO_CLASSIFY
from cryorient.particles import Particles

Method = Literal["vdm", "kmeans"]

SMALLEST_BOX = 24
USUAL_NEIGHBOURS, USUAL_CLASSES, GRAPH_NEIGHBOURS = 40, 36, 50
IMAGES_PER_NEIGHBOUR, IMAGES_PER_CLASS = 40, 50
SEED_CANDIDATES = 2000
KMEANS_ROUNDS = {"vdm": 5, "kmeans": 20}


@dataclass(frozen=True)
class Classification:
    """What `classify` finds. Arrays have one row for each usable particle, `whitened.rows`.

    Attributes:
        origins: (n, 2) in fractions of the box.
        invariant: the neighbours by d_RID, which make the graph.
        neighbours: those after vector diffusion; the same with method "kmeans".
        eigenvalues: (frequencies, ·) of the graph; None with method "kmeans".
        quality: (n,) the triplet consistency, from 0 to 1.
        assignment: to the classes, which are numbered from 0, best first.
        averages: (classes, box, box), on the particles' grid.
    """

    particles: Particles
    method: str
    whitened: Whitened
    origins: Array
    invariant: Neighbours
    neighbours: Neighbours
    eigenvalues: Array | None
    quality: Array
    assignment: Assignment
    averages: Array

    @property
    def class_sizes(self) -> Array:
        return np.bincount(self.assignment.label)

    @property
    def class_quality(self) -> Array:
        return np.bincount(self.assignment.label, self.quality) / self.class_sizes

    @property
    def origins_angstrom(self) -> Array:
        return self.origins * self.particles.grid.side_angstrom

    def by_input_row(self, values: Array, fill: float = 0) -> Array:
        """Spread values over the table's rows, with `fill` for unusable particles."""
        spread = np.full((len(self.particles), *values.shape[1:]), fill, values.dtype)
        spread[self.whitened.rows] = values
        return spread

    def neighbour_arrays(self) -> dict[str, Array]:
        """The content of `neighbours.npz`: `index`, `mirror`, `angle` (degrees) and `shift` (Å)."""
        found, origins = self.neighbours, self.origins_angstrom.astype(np.float32)
        shift = (
            np.einsum("nkij,nkj->nki", found.transforms, origins[found.index]) - origins[:, None]
        )
        return {
            "index": self.by_input_row(self.whitened.rows[found.index], fill=-1),
            "mirror": self.by_input_row(found.mirror),
            "angle": self.by_input_row((np.degrees(found.angle_radians) + 180) % 360 - 180),
            "shift": self.by_input_row(shift),
        }

    def image_averages(self) -> Iterator[Array]:
        """Batches of one denoised image for each row of the table; blank where it is unusable."""
        rows, start, written = self.whitened.rows, 0, 0
        for batch in neighbour_averages(
            self.particles, self.whitened, self.origins, self.neighbours
        ):
            own, start = rows[start : start + len(batch)], start + len(batch)
            end = len(self.particles) if start == len(rows) else own[-1] + 1
            spread = np.zeros((end - written, *batch.shape[1:]), np.float32)
            spread[own - written], written = batch, end
            yield spread

    def to_dict(self) -> dict[str, Any]:
        return {
            "particles": len(self.whitened),
            **asdict(self.particles.grid),
            "method": self.method,
            "neighbours": self.neighbours.index.shape[1],
            "class_sizes": self.class_sizes.tolist(),
            "class_quality": self.class_quality.tolist(),
            "median_quality": float(np.median(self.quality)),
            "median_offset_angstrom": float(np.median(np.hypot(*self.origins_angstrom.T))),
        }


def classify_particles(
    particles: Particles, method: str, neighbours: int | None, classes: int | None, seed: int
) -> Classification:
    """No pose or origin in the table is read."""
    if method not in KMEANS_ROUNDS:
        raise InputError(f"--method must be one of {', '.join(KMEANS_ROUNDS)}, not {method!r}")
    if particles.grid.box < SMALLEST_BOX:
        raise InputError(
            f"{particles.path}: classification needs a box of at least {SMALLEST_BOX} px"
        )
    _counts(particles, len(particles), neighbours, classes)  # refuse before the images are read
    whitened = whiten(particles)
    neighbours, classes = _counts(particles, len(whitened), neighbours, classes)
    if not structure_found(whitened, seed):
        raise InputError(
            f"{particles.path}: the images look like pure noise, so there is nothing to classify"
        )

    origins = centre(whitened, seed)
    components = steerable_pca(whitened, origins)
    images = components.expand_all(whitened, origins)
    degree = int(np.clip(len(images) // IMAGES_PER_NEIGHBOUR, 10, GRAPH_NEIGHBOURS))
    invariant = invariant_neighbours(components, images, max(degree, neighbours), seed)
    if method == "vdm":
        found, eigenvalues = diffusion_neighbours(
            invariant.first(degree), max(neighbours, 10), seed
        )
    else:
        found, eigenvalues = invariant.first(max(neighbours, 10)), None
    quality = triplet_consistency(components, images, found)

    seeds = _first_templates(
        components, images, found if method == "vdm" else None, quality, classes, seed
    )
    assignment = _ranked(kmeans(components, images, seeds, KMEANS_ROUNDS[method])[0], quality)
    averages = class_averages(particles, whitened, origins, assignment, assignment.label.max() + 1)
    return Classification(
        particles,
        method,
        whitened,
        origins,
        invariant.first(neighbours),
        found.first(neighbours),
        eigenvalues,
        quality,
        assignment,
        averages,
    )


def _counts(
    particles: Particles, images: int, neighbours: int | None, classes: int | None
) -> tuple[int, int]:
    """The numbers of neighbours and of classes: those asked for, or what suits so many images."""
    if images < MIN_IMAGES_TO_CLASSIFY:
        raise InputError(
            f"{particles.path}: has too few usable images to classify: "
            f"{images}, of at least {MIN_IMAGES_TO_CLASSIFY}"
        )
    if neighbours is None:
        neighbours = int(np.clip(images // IMAGES_PER_NEIGHBOUR, 10, USUAL_NEIGHBOURS))
    if classes is None:
        classes = min(images // IMAGES_PER_CLASS, USUAL_CLASSES)
    for option, count, most in (
        ("--neighbours", neighbours, MAX_NEIGHBOURS),
        ("--classes", classes, MAX_CLASSES),
    ):
        if not 1 <= count <= (most := min(most, images // 2)):
            raise InputError(
                f"{particles.path}: {option} must be from 1 to {most} "
                f"for {images:,} images, not {count}"
            )
    return neighbours, classes


def _first_templates(
    components: Components,
    images: Array,
    neighbours: Neighbours | None,
    quality: Array,
    classes: int,
    seed: int,
) -> Array:
    """Distinct neighbour averages of good particles; without neighbours, random images."""
    rows = np.random.default_rng(seed).permutation(len(images))[: max(SEED_CANDIDATES, 2 * classes)]
    if neighbours is None:
        return images[rows[:classes]] * components.shrinkage()
    rows = rows[np.argsort(-quality[rows])][: max(3 * len(rows) // 4, classes)]
    return spread_seeds(
        components.basis.layout, neighbour_means(components, images, neighbours[rows]), classes
    )


def _ranked(assignment: Assignment, quality: Array) -> Assignment:
    """Drop empty classes, and number the rest by mean quality. A small class counts for less."""
    _, label, sizes = np.unique(assignment.label, return_inverse=True, return_counts=True)
    merit = np.bincount(label, quality) / (sizes + 0.05 * sizes.mean() + 1)
    return replace(assignment, label=np.argsort(np.argsort(-merit))[label])
