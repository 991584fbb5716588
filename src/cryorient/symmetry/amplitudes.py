"""Is an asymmetric part a state of the molecule, or one way in which it bends?

An image's residual is Σ c_g·A_g, over the symmetry mates A_g of an asymmetric part A. Flexibility
gives all c_g a Gaussian spread about zero, as in probabilistic PCA (Tipping and Bishop 1999). On
top of that, one mate has an amplitude. In a state it is the same for a fraction of the particles
and zero for the rest. On a hinge it is spread evenly about zero.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from cryorient.alignment.likelihood import log_likelihood
from cryorient.arrays import Array

MINORITIES, MAJORITIES = np.linspace(0.01, 0.5, 50), np.linspace(0.5, 0.99, 50)
# A state's amplitude varies by a fifth: pose and strain absorb more of it in some views.
STATE = np.array([0, 0.75, 1, 1.25])
HINGE = np.linspace(-1, 1, 7)  # amplitudes, over the largest
# Of the amplitude and the spread, in units of the noise, and of the log of the noise's level.
STARTS = (1.0, 0.7, -0.5), (3.0, 0.7, -0.5)
# The covariance of matches over N is ½ by the noise model. Ice, which passes through the CTF, adds
# to that, but anything beyond this is structure.
MOST_NOISE = 0.7
# Log-likelihood ratios at the 1% and 5% levels, for one parameter (Wilks 1938).
CLEAR_RATIO, LIKELY_RATIO = 3.32, 1.92


@dataclass(frozen=True)
class AmplitudeModel:
    """One distribution of the amplitudes, at its likeliest.

    Attributes:
        gains: (n,) each image's log-likelihood, over that of the rigid symmetric map.
        fraction: of the particles that are in the state; zero for a hinge.
    """

    gains: Array
    amplitude: float
    fraction: float

    @property
    def total(self) -> float:
        return float(self.gains.sum())


@dataclass(frozen=True)
class Accounts:
    """Rival accounts of one asymmetric part.

    Attributes:
        majority, minority: a state of so many of the particles. Only the first breaks the group.
        hinge: a deviation whose mean is zero.
        rigid: a state of a majority, with no flexibility.
    """

    majority: AmplitudeModel
    minority: AmplitudeModel
    hinge: AmplitudeModel
    rigid: AmplitudeModel

    @property
    def best(self) -> AmplitudeModel:
        return max(self.minority, self.majority, self.hinge, key=lambda model: model.total)

    @property
    def symmetric(self) -> AmplitudeModel:
        """The best under which the group holds."""
        return max(self.minority, self.hinge, key=lambda model: model.total)

    @property
    def shows_a_state(self) -> bool:
        return self.best.total - self.hinge.total > CLEAR_RATIO

    @property
    def state(self) -> AmplitudeModel:
        """The state that the images show, or else the one that they might hide."""
        return self.best if self.shows_a_state else self.rigid


class Amplitudes:
    """From matches X (n, mates) with each mate of a part, and their products N (n, mates, mates).

    X is Gaussian, with mean N·c and covariance N/2, so it is whitened in N's eigenvectors. The
    noise's level is fitted too: neighbours make that of a whole image too high for its middle.
    """

    def __init__(self, matches: Array, norms: Array) -> None:
        values, vectors = np.linalg.eigh(norms.astype(float))
        self._seen = values > 1e-4 * values[:, -1:].clip(1e-30)
        self._values = values * self._seen
        projected = np.einsum("ngj,ng->nj", vectors, matches)
        self._whitened = self._seen * projected / np.sqrt(np.where(self._seen, values, 1))
        self._mates = vectors * np.sqrt(self._values)[:, None]
        self._squares = self._mates**2
        observed = (self._whitened**2).sum() / max(self._seen.sum(), 1)
        self._noise = np.clip(observed, 1e-9, MOST_NOISE)
        self._baseline = self.log_likelihoods(np.zeros(1), 0, self._noise)
        self._unit = np.sqrt(self._noise / max(self._values.mean(), 1e-30))

    def accounts(self) -> Accounts:
        def state(fractions: Array, flexible: bool = True) -> AmplitudeModel:
            weights = np.array([1 - fractions, *[fractions / 3] * 3])
            return self._fit(STATE if flexible else np.sign(STATE), weights, fractions, flexible)

        hinge = self._fit(HINGE, np.full((len(HINGE), 1), 1 / len(HINGE)), np.zeros(1), True)
        return Accounts(state(MAJORITIES), state(MINORITIES), hinge, state(MAJORITIES, False))

    def log_likelihoods(self, amplitudes: Array, variance: float, noise: float) -> Array:
        """(n, amplitudes) up to a constant, averaged over which mate has the amplitude.

        Args:
            variance: of each c_g.
            noise: the covariance of X, over N.
        """
        precisions = self._seen / (noise + variance * self._values)
        without = np.log(precisions + ~self._seen) - precisions * self._whitened**2
        match = self._mates @ (precisions * self._whitened)[:, :, None] / 2
        scores = log_likelihood(match, self._squares @ precisions[:, :, None] / 2, amplitudes)
        top = scores.max(axis=1)
        over_mates = np.log(np.exp(scores - top[:, None]).mean(axis=1)) + top
        return over_mates + without.sum(axis=1, keepdims=True) / 2

    def _fit(
        self, pattern: Array, weights: Array, fractions: Array, flexible: bool
    ) -> AmplitudeModel:
        """Amplitudes (k,) up to a factor, with the best of some distributions (k, ·) over them."""

        def model(x: Array) -> AmplitudeModel:
            amplitude, spread = self._unit * x[:2]
            variance = flexible * spread**2 / self._mates.shape[1]
            noise = self._noise * np.exp(x[2])
            scores = self.log_likelihoods(amplitude * pattern, variance, noise)
            top = scores.max(axis=1, keepdims=True)
            gains = np.log(np.exp(scores - top) @ weights) + top - self._baseline
            best = gains.sum(axis=0).argmax()
            return AmplitudeModel(gains[:, best], float(amplitude), float(fractions[best]))

        bounds = (0, 100), (0, 100), (-5, np.log(MOST_NOISE / self._noise))
        fits = [
            optimize.minimize(lambda x: -model(x).total, start, bounds=bounds, tol=1e-5)
            for start in STARTS
        ]
        return model(min(fits, key=lambda fit: fit.fun).x)
