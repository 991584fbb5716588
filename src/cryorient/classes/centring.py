"""Stage 3: find each particle's origin, with no reference.

First against the rotational mean of all images, then against K-means classes, and last against the
averages of neighbours, which also cover the rare views. An origin is a posterior mean under a
Gaussian prior whose width is learnt too, so images that are centred already stay where they are.
Origins and steps are in fractions of the box.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from cryorient.arrays import Array
from cryorient.classes.class_centres import class_offsets
from cryorient.classes.kmeans import (
    align_to,
    class_means,
    kmeans,
    log_likelihoods,
    matching_device,
    spread_seeds,
)
from cryorient.classes.neighbours import diffusion_neighbours, invariant_neighbours, neighbour_means
from cryorient.classes.steerable_pca import Components, steerable_pca
from cryorient.classes.whitening import Whitened
from cryorient.compute.cluster import map_shares
from cryorient.compute.devices import device_of
from cryorient.compute.progress import Advance
from cryorient.compute.threads import joined, parallel_map, pieces, split
from cryorient.geometry.grids import hexagonal_lattice
from cryorient.imaging.fourier_bessel import fourier_bessel_functions
from cryorient.imaging.steerable import SteerableBasis

FARTHEST = 0.22
# Picks that scatter less than this are left alone: moving them would only add noise.
CENTRED = 0.006
FAR_OFF_CENTRE = 0.025
MEAN_STEP, WIDE_STEP, NEAR_STEP = 0.025, 0.022, 0.012
MEAN_ROUNDS, NEIGHBOUR_ROUNDS = 6, 4
CLASS_ROUNDS_ARE_WIDE = (True, True, False) * 2
TRAINING_IMAGES, FOLDS = 2400, 4
IMAGES_PER_CLASS, MOST_CLASSES = 30, 48
NEIGHBOURS, LANDMARKS = 20, 160
# A class is never quite an image's own view, so it is trusted a little less than fully.
LIKENESS = 0.85
ROWS_PER_TASK, USUAL_SHIFTS = 2048, 100


def centre(whitened: Whitened, seed: int = 0, most_rounds: int = NEIGHBOUR_ROUNDS) -> Array:
    """Origins (n, 2): moving an image by its origin centres it."""
    rng, functions = np.random.default_rng(seed), fourier_bessel_functions(whitened.disc)
    rows = rng.permutation(len(whitened))[:TRAINING_IMAGES]
    sample = replace(
        whitened,
        spectra=whitened.spectra[rows],
        rows=whitened.rows[rows],
        levels=whitened.levels[rows],
    )
    origins, variance = centre_on_mean(sample, functions)
    origins, variance = centre_on_classes(sample, functions, origins, variance, rng)
    if variance < CENTRED**2:
        return np.zeros((len(whitened), 2))
    rounds = most_rounds if variance > FAR_OFF_CENTRE**2 else 1
    for round_ in range(rounds):
        components = steerable_pca(sample, origins, functions)
        images = components.expand_all(sample, origins)
        graph = invariant_neighbours(components, images, 3 * NEIGHBOURS // 2)
        means = neighbour_means(
            components, images, diffusion_neighbours(graph, NEIGHBOURS, seed)[0]
        )
        templates = spread_seeds(
            components.basis.layout, means[round_ % 2 :: 2], min(LANDMARKS, len(sample) // 6)
        )
        spectra = (whitened if round_ + 1 == rounds else sample).spectra
        work = partial(_match_twice, components, templates, variance)
        origins = np.concatenate(list(map_shares("Centring", work, spectra)))
    return origins


def _match_twice(
    components: Components, templates: Array, variance: float, spectra: Array, advance: Advance
) -> Array:
    """Origins (n, 2), from shifts over the whole prior and then from finer ones."""
    pairs = USUAL_SHIFTS * len(spectra) * len(templates)
    device, origins = matching_device(components.basis.layout, templates, pairs), []
    for own in split(spectra, TRAINING_IMAGES * device.batch_factor):
        own = device.put(own)
        rough = _match(own, components, templates, variance)[0]
        origins.append(_match(own, components, templates, variance, rough)[0])
        advance(len(own))
    return np.concatenate(origins)


def centre_on_mean(whitened: Whitened, functions: dict[int, Array]) -> tuple[Array, float]:
    """Origins (n, 2) that match each image to the rotational mean, and the prior's variance."""
    disc, shifts = whitened.disc, hexagonal_lattice(MEAN_STEP, FARTHEST)
    basis = SteerableBasis.from_radial(disc.frequencies, {0: functions[0]})
    factors = disc.shift_factors(shifts)
    waves = np.stack([factors.real, factors.imag], axis=2)
    squares = (shifts**2).sum(axis=1)

    spectra = whitened.spectra.reshape(len(whitened), -1)
    origins, variance = np.zeros((len(whitened), 2)), (FARTHEST / 4) ** 2
    for _ in range(MEAN_ROUNDS):
        profile = functions[0] @ basis.expand(whitened.spectra, origins).real.mean(axis=0)
        templates = (waves * profile.reshape(len(disc), 1, -1)).reshape(len(shifts), -1)
        weights = special.softmax(2 * spectra @ templates.T - squares / (2 * variance), axis=1)
        origins, variance = weights @ shifts, max((weights @ squares).mean() / 2, MEAN_STEP**2 / 16)
    return origins, float(variance)


def centre_on_classes(
    whitened: Whitened,
    functions: dict[int, Array],
    origins: Array,
    variance: float,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """Improve origins and the prior's variance, by K-means with shifts."""
    origins, fold = origins.copy(), np.arange(len(whitened)) % FOLDS
    classes = int(np.clip(len(whitened) // IMAGES_PER_CLASS, 2, MOST_CLASSES))
    for round_, wide in enumerate(CLASS_ROUNDS_ARE_WIDE):
        if round_ % 2 == 0:
            components = steerable_pca(whitened, origins, functions)
        layout, images = components.basis.layout, components.expand_all(whitened, origins)
        if round_ == 0:
            assignment = kmeans(components, images, images[:classes] * components.shrinkage(), 3)[0]
        assignment, spread = replace(assignment, label=_refill(assignment.label, classes, rng)), 0.0
        for own in (fold == number for number in range(FOLDS)):
            # An image is matched to averages that hold none of its own noise.
            templates = class_means(components, images[~own], assignment[~own], classes)[0]
            spectra, around = whitened.spectra[own], None if wide else origins[own]
            origins[own], spreads, label = _match(spectra, components, templates, variance, around)
            images[own] = components.expand(spectra, origins[own])
            assignment[own] = align_to(layout, images[own], templates, label)
            spread += spreads.sum() / len(whitened)
        origins -= class_offsets(
            whitened.disc, components, images, origins, assignment, classes, variance
        )
        if (variance := float((origins**2).mean() + spread)) < CENTRED**2:
            break
    return origins, variance


def _refill(label: Array, classes: int, rng: np.random.Generator) -> Array:
    """A class that has dwindled takes half of the largest."""
    label = label.copy()
    for small in np.flatnonzero(np.bincount(label, minlength=classes) < len(label) / classes / 4):
        members = np.flatnonzero(label == np.bincount(label).argmax())
        label[rng.permutation(members)[: len(members) // 2]] = small
    return label


def _match(
    spectra: Array,
    components: Components,
    templates: Array,
    variance: float,
    around: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Try shifts over the whole prior, or around some origins, on the spectra's device.

    Returns origins (n, 2), what the posterior adds to their mean square, and the best templates.
    """
    sd, device, xp = np.sqrt(variance), device_of(spectra), device_of(spectra).xp
    step = min(WIDE_STEP if around is None else NEAR_STEP, 1.5 * sd)
    offsets = hexagonal_lattice(step, min(3.3 * sd, FARTHEST) if around is None else 2.01 * step)
    starts = np.zeros((len(spectra), 2)) if around is None else around
    adjacent = np.linalg.norm(offsets[:, None] - offsets, axis=2) < 1.5 * step
    # The mean is part of every template, so its own match at each shift counts.
    basis, whole = components.basis, LIKENESS * templates + components.mean

    def match(piece: slice) -> tuple[Array, Array, Array]:
        trials = starts[piece, None] + offsets
        images = basis.expand(
            spectra[piece], trials.reshape(-1, 2), np.repeat(np.arange(len(trials)), len(offsets))
        )
        scores = log_likelihoods(basis.layout, images, whole).reshape(len(trials), len(offsets), -1)
        scores -= device.put((trials**2).sum(axis=2) / (2 * variance))[..., None]
        weights = xp.exp(xp.maximum(scores - scores.max(axis=(1, 2), keepdims=True), -40))
        by_shift, by_template = device.get((weights.sum(axis=2), weights.sum(axis=1)))
        by_shift /= by_shift.sum(axis=1, keepdims=True)
        peak = by_shift * adjacent[by_shift.argmax(axis=1)]
        found = starts[piece] + peak @ offsets / peak.sum(axis=1, keepdims=True)
        spread = (np.einsum("ns,nsi->n", by_shift, trials**2) - (found**2).sum(axis=1)) / 2
        return found, spread, by_template.argmax(axis=1)

    size = device.batch_factor * ROWS_PER_TASK // len(offsets)
    parts = parallel_map(match, pieces(len(spectra), size))
    found, spread, label = joined(parts)
    return found, spread, label
