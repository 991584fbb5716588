"""A mixture of 2D classes, and its expectation-maximisation.

Each quarter of the images is aligned to references made from the other three, so that no image
matches its own noise. The references are made again after each quarter.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
from scipy import special

from cryorient.arrays import Array
from cryorient.classes.centring import FAR_OFF_CENTRE, OriginTemplates, match_origins
from cryorient.classes.expectation import expect
from cryorient.classes.pruning import prune
from cryorient.classes.references import ClassSums, Fits, MaskedBasis, ReferencePrior, References
from cryorient.compute.threads import parallel_map, pieces
from cryorient.diffusion.vector import plane_transforms
from cryorient.geometry.grids import hexagonal_lattice
from cryorient.imaging.disc import WEIGHT, FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch

FOLDS, IMAGES_PER_TASK, IMAGES_FOR_VARIATION = 4, 128, 1000
# The first band has all the classes. The second sheds the spare ones, in so many steps.
FIRST_ITERATIONS, SHEDDING, MOST_ITERATIONS = 4, 5, 12
WIDE_ITERATIONS = 2  # of the first, in which far-off picks are centred again
# A band is done once fewer than this fraction of the images change their reference.
SETTLED_AT_FIRST, SETTLED = 0.25, 0.15
# The band rises if its outer fifth holds this fraction of the references' power over the noise.
RISING_POWER = 0.02
SHIFT_STEP = 0.35  # of the shortest wave
# A class shows the molecule if its median score passes these: in nats, and of all images' median.
LEAST_CLASS_SCORE, LEAST_SCORE_FRACTION = 1.0, 0.25
CLEAR_CLASS_SCORE = 5.0  # which is enough, whatever the other classes score
# Views within a class differ. As fractions of the variance between classes; the likeliest is taken.
VARIATIONS = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.4])
RARE_VARIATION = 4  # times as much, for a view that lies between the classes
SHELL_GROUPS, REFITTING = 3, 1.4  # the second widens the shifts, which start farther off


def nearby_shifts(band: float, angle_radians: float = 0) -> Array:
    """(7, 2) no shift, and a hexagon of them."""
    hexagon = hexagonal_lattice(SHIFT_STEP / band, 1.01 * SHIFT_STEP / band)
    return hexagon @ plane_transforms(np.array(False), np.array(angle_radians))


@dataclass(frozen=True)
class Classifier:
    """A mixture, as it aligns and scores images.

    Attributes:
        fractions, molecular: (classes,) of the images, and which classes show the molecule.
        variation: the equally likely `VARIATIONS` of an image about its class.
    """

    references: References
    fractions: Array
    molecular: Array
    origin_variance: float
    band: float
    variation: Array = field(default_factory=lambda: np.zeros(1))

    def align(self, batch: FourierBatch, trials: Array) -> tuple[Fits, Array]:
        """As `expect`. Every class that is left has one prior, or the largest would grow."""
        log_priors = np.where(self.fractions > 0, 0, -np.inf).astype(np.float32)
        return expect(batch, self.references, log_priors, trials, self.origin_variance)

    def scores(self, batch: FourierBatch, fits: Fits, log_likelihoods: Array) -> Array:
        fractions = self.fractions[self.molecular] / self.fractions[self.molecular].sum()
        molecule = special.logsumexp(log_likelihoods[:, self.molecular] + np.log(fractions), axis=1)
        gains = self.references.variation_evidence(batch, fits, self.variation)
        molecule += special.logsumexp(gains, axis=1) - np.log(len(self.variation))
        origins_angstrom = fits.origins * batch.grid.side_angstrom
        return molecule - self.references.junk.log_evidence(batch, origins_angstrom)


class Mixture:
    """Images in memory, in random order, and their classes so far."""

    def __init__(
        self, images: FourierBatch, fits: Fits, radius: float, rng: np.random.Generator
    ) -> None:
        self._all, self.fits, self._radius, self._rng = images, fits, radius, rng
        self._folds = pieces(len(images), -(-len(images) // FOLDS))
        self._first_origins = fits.origins.copy()
        self.fractions = np.ones(2 * (fits.assignment.label.max() + 1))
        self.band, self._is_far_off = 0.0, fits.origins.std() > FAR_OFF_CENTRE

    def start(self, first_band: float, second_band: float) -> None:
        """Refine all the classes."""
        self._use_band(first_band)
        for iteration in range(FIRST_ITERATIONS):
            moved = self._iterate(wide=iteration < WIDE_ITERATIONS)
            if iteration and moved < SETTLED_AT_FIRST:
                break
        self._raise_band(second_band)
        self._iterate(wide=True)

    def finish(self, classes: int, last_band: float) -> None:
        """Shed the spare classes, and those that cannot be told apart."""
        counts = np.geomspace(max(len(self.fractions), classes), classes, SHEDDING + 1)[1:]
        moved = 1.0
        for iteration in range(MOST_ITERATIONS):
            most = round(counts[min(iteration, SHEDDING - 1)])
            dropped = self._prune(most)
            if not dropped and most == classes and (moved < SETTLED or iteration > SHEDDING):
                break
            moved = self._iterate(wide=iteration == 1)
        if self._raise_band(last_band):
            self._iterate()

    @property
    def origin_variance(self) -> float:
        return float((self.fits.origins**2).mean()) + (SHIFT_STEP / self.band / 2) ** 2

    def references(self, without: int | None = None) -> References:
        """Of all the folds, or all but one."""
        others = [sums for fold, sums in enumerate(self._sums) if fold != without]
        return self._prior.references(ClassSums.total(others))

    def scores(self, classifier: Classifier) -> Array:
        return np.concatenate(
            parallel_map(
                lambda rows: classifier.scores(
                    self._images[rows], self.fits[rows], self._log_likelihoods[rows]
                ),
                pieces(len(self._images), 4 * IMAGES_PER_TASK),
            )
        )

    def scorer(self) -> Classifier:
        """It takes for the molecule those classes that explain their members better than junk."""
        classifier, rows = self.classifier(), slice(IMAGES_FOR_VARIATION)
        gains = classifier.references.variation_evidence(
            self._images[rows], self.fits[rows], VARIATIONS
        )
        classifier = replace(
            classifier,
            variation=VARIATIONS[np.median(gains, axis=0).argmax()] * np.array([1, RARE_VARIATION]),
        )
        scores, label = self.scores(classifier), self.fits.classes
        medians = np.full(len(self.fractions), -np.inf)
        for number in np.unique(label):
            medians[number] = np.median(scores[label == number])
        typical = np.sort(medians[label])[len(label) // 2]
        least = np.clip(LEAST_SCORE_FRACTION * typical, LEAST_CLASS_SCORE, CLEAR_CLASS_SCORE)
        # Dark blobs can look alike too, but are the opposite of the mean image.
        references = classifier.references
        is_bright = (references.coefficients.real @ references.junk.mean[:, 0] > 0).repeat(2)
        molecular = medians >= np.minimum(np.where(is_bright, least, CLEAR_CLASS_SCORE), typical)
        return replace(classifier, molecular=molecular)

    def half_sums(self, halves: Array) -> Array:
        """(classes, 2, ·, ·) sums of each half's images, whose noise played no part in alignment.

        Noise is independent from shell to shell. So each third of the shells is summed in the
        classes and poses that the other two thirds give. Shifts are tried around the first origins,
        because the refined ones have been fitted to all the noise.
        """
        parts = []
        for fold, rows in enumerate(self._folds):
            work = partial(self._independent_sums, self.classifier(fold), halves)
            parts += parallel_map(work, _tasks(rows))
        whitened = self._basis.images(reduce(np.add, parts), np.sqrt(self._basis.weights))
        return whitened.reshape(-1, 2, *whitened.shape[1:])

    def _independent_sums(self, classifier: Classifier, halves: Array, rows: slice) -> Array:
        batch, parts = self._images[rows], []
        for group in range(SHELL_GROUPS):
            is_summed = (batch.disc.shells % SHELL_GROUPS == group)[:, None]
            aligned, summed = (
                replace(batch, transforms=batch.transforms * used)
                for used in (~is_summed, is_summed)
            )
            trials = self._first_origins[rows, None] + REFITTING * nearby_shifts(self.band, group)
            fits = classifier.align(aligned, trials)[0]
            label = 2 * fits.classes + halves[rows]
            parts.append(self._basis.data_sums(summed, fits, label, 2 * len(self.fractions)))
        return reduce(np.add, parts)

    def classifier(self, without: int | None = None) -> Classifier:
        kept = self.fractions > 0
        return Classifier(
            self.references(without), self.fractions, kept, self.origin_variance, self.band
        )

    def _use_band(self, band: float) -> None:
        self.band = band
        self._images = self._all.on_disc(FourierDisc.of(self._all.grid.box, band))
        weights = self._images.weights.mean(axis=0)
        self._basis = MaskedBasis.of(self._images.disc, self._radius, weights)
        self._sums = [self._sum(rows) for rows in self._folds]

    def _sum(self, rows: slice) -> ClassSums:
        count = len(self.fractions) // 2
        return ClassSums.total(
            parallel_map(
                lambda task: self._basis.sums(self._images[task], self.fits[task], count),
                _tasks(rows),
            )
        )

    def _iterate(self, wide: bool = False) -> float:
        """If `wide`, far-off picks are centred again.

        Returns the fraction of images that changed their reference.
        """
        before = self.fits.assignment.label.copy()
        self._prior = ReferencePrior.of(self._basis, ClassSums.total(self._sums))
        shifts = nearby_shifts(self.band, self._rng.uniform(0, 2 * np.pi))
        self._log_likelihoods = np.empty((len(before), len(self.fractions)), np.float32)
        for fold, rows in enumerate(self._folds):
            classifier = self.classifier(fold)
            templates = (
                self._origin_templates(classifier.references) if wide and self._is_far_off else None
            )
            work = partial(self._align, classifier, shifts, templates)
            self._sums[fold] = ClassSums.total(parallel_map(work, _tasks(rows)))
        return float(np.mean(before != self.fits.assignment.label))

    def _align(
        self, classifier: Classifier, shifts: Array, templates: OriginTemplates | None, rows: slice
    ) -> ClassSums:
        """With templates, the best origin in the whole prior is tried too."""
        batch, trials = self._images[rows], self.fits.origins[rows, None] + shifts
        if templates:
            root = np.sqrt(np.maximum(self._basis.weights, 1e-30))
            whitened = batch.transforms[:, :, :WEIGHT] / root[:, None]
            far = match_origins(whitened, templates, classifier.origin_variance)[0]
            trials = np.hstack([trials, far[:, None]])
        self.fits[rows], self._log_likelihoods[rows] = classifier.align(batch, trials)
        return self._basis.sums(batch, self.fits[rows], len(classifier.references))

    def _origin_templates(self, references: References) -> OriginTemplates:
        """For whitened transforms, in an orthonormal basis."""
        basis = references.prior.basis.times(np.sqrt(self._basis.weights))
        return OriginTemplates(self._images.disc, basis, references.coefficients)

    def _prune(self, most: int) -> bool:
        """Returns whether any class was dropped. `_iterate` then finds its members another."""
        before = np.count_nonzero(self.fractions)
        self.fractions = prune(self._log_likelihoods, self.fractions > 0, most)
        if np.count_nonzero(self.fractions) == before:
            return False
        is_used = self.fractions.reshape(-1, 2).sum(axis=1) > 0
        self.fractions = self.fractions[is_used.repeat(2)]
        label = self.fits.assignment.label
        label[:] = np.where(is_used[label], is_used.cumsum()[label] - 1, -1)
        self._sums = [sums[is_used] for sums in self._sums]
        return True

    def _raise_band(self, band: float) -> bool:
        """Only if the references have signal near the edge of this one. Returns whether it rose."""
        references, basis = self.references(), self._basis
        weights = basis.weights.ravel() @ basis.ring_of_sample
        power = weights * (references.templates.ring_power @ references.sizes)
        radii = basis.disc.radii.ravel()[basis.ring_of_sample.argmax(axis=0)]
        edge_power = power[radii > 0.8 * self.band].sum()
        if rises := bool(band > self.band and edge_power > RISING_POWER * power.sum()):
            self._use_band(band)
        return rises


def _tasks(rows: slice) -> list[slice]:
    """An even number of them, of one size."""
    count = 2 * math.ceil((rows.stop - rows.start) / (3 * IMAGES_PER_TASK))
    edges = np.linspace(rows.start, rows.stop, count + 1).astype(int)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges.tolist())]
