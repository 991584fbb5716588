"""How well an image is explained by something that is not the molecule.

Ice, a contaminant or another protein matches the reference far better than noise does, since any
blob matches any other. So the rival is a random blob: a Gaussian whose components have the means
and variances of the molecule's own projections, or many times those. The molecule beats it only
where an image has the very combination of components that some pose gives.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from cryorient.alignment.plan import GridPlan
from cryorient.alignment.templates import Templates, compress_templates
from cryorient.arrays import Array
from cryorient.geometry import healpix_views
from cryorient.imaging.disc import FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.imaging.steerable import as_pairs

NSIDE = 4
# For each kind of junk: its mean and its standard deviations, in those of the molecule's images.
KINDS = ((0.0, 0.0), (0.6, 0.6), (1.0, 1.0), (1.5, 2.0), (0.0, 1.5), (0.0, 5.0))
MEAN_SD = 0.3  # of the mean's own size
# The prior behind a confidence, which must not depend on what else is in the file.
USUAL_PARTICLE_FRACTION = 0.9
PARTICLE_FRACTION_RANGE = (0.05, 0.98)  # no data set is known to be pure
# The mean evidence for junk over noise. Below, the images rule out anything as strong as the
# molecule. Above, they clearly hold something.
FAINT_EVIDENCE_RANGE = (-0.7, 0.45)
MOST_EVIDENCE = 3.0  # that one image adds to that mean


def is_too_faint(junk_evidence: Array) -> bool:
    """Whether images show neither that they hold an object, nor that they lack one."""
    low, high = FAINT_EVIDENCE_RANGE
    return len(junk_evidence) > 0 and bool(
        low < junk_evidence.clip(max=MOST_EVIDENCE).mean() < high
    )


def particle_probabilities(scores: Array, fraction: float = USUAL_PARTICLE_FRACTION) -> Array:
    """(n,) that each image is a particle, from its score, where this fraction of all images are."""
    return special.expit(scores + special.logit(fraction))


def particle_fraction(scores: Array) -> float:
    """The fraction of particles that makes these scores likeliest."""
    fraction = 0.5
    for _ in range(50):
        mean = particle_probabilities(scores, fraction).mean()
        fraction = float(np.clip(mean, *PARTICLE_FRACTION_RANGE))
    return fraction


def likely_particles(scores: Array) -> Array:
    """(n,) which images are likelier particles than junk, given how much junk they hold."""
    return particle_probabilities(scores, particle_fraction(scores)) > 0.5


def mixture_log_likelihoods(scores: Array, fraction: float) -> Array:
    """(n,) of images that may be particles or junk, over that of junk."""
    return np.logaddexp(scores + np.log(fraction), np.log1p(-fraction))


@dataclass(frozen=True)
class JunkModel:
    """Gaussian junk, in the basis of some templates.

    Attributes:
        mean, variance: (coefficients, real or imaginary) over all poses, at the mean scale factor.
    """

    templates: Templates
    mean: Array
    variance: Array

    @classmethod
    def like(cls, transform: Array, plan: GridPlan, disc: FourierDisc, scale: float) -> "JunkModel":
        """From a reference's padded transform, within a plan's band."""
        views = healpix_views(NSIDE)
        untapered = replace(plan, taper=np.ones_like(plan.taper))
        templates = compress_templates(transform, views[: len(views) // 2], untapered, disc)
        values = scale * templates.coefficients
        is_round = templates.basis.layout.order_of[:, None] == 0
        mean = values.mean(axis=(0, 3)) * is_round
        power = (values**2).mean(axis=(0, 3))
        # Rotating an image shares each other order's power between its two parts.
        variance = np.where(is_round, power - mean**2, power.mean(axis=1, keepdims=True))
        variance = variance.clip(0) + (MEAN_SD * mean) ** 2
        return cls(templates, mean.astype(np.float32), variance.astype(np.float32))

    def log_evidence(self, batch: FourierBatch, origins_angstrom: Array) -> Array:
        """(n,) over that of noise, for weighted images with these origins (n, 2)."""
        templates, device, transforms = self.templates, batch.device, batch.transforms
        origins = origins_angstrom / batch.grid.side_angstrom
        matches = as_pairs(templates.basis.expand(transforms, origins)).reshape(len(batch), -1)
        norms = templates.ring_weights(transforms) @ device.keep(templates.component_power)
        norms = norms.repeat(2, axis=1)
        kinds = device.xp.zeros((len(KINDS), len(batch)), np.float32)
        for kind, (mean_factor, sd_factor) in enumerate(KINDS):
            if mean_factor or sd_factor:
                moments = (mean_factor * self.mean.ravel(), sd_factor**2 * self.variance.ravel())
                mean, variance = device.put(moments)
                excess, widening = matches - 2 * mean * norms, 1 + 2 * variance * norms
                about_mean = excess * excess * variance / widening - device.xp.log(widening)
                kinds[kind] = ((matches + excess) @ mean + about_mean.sum(axis=1)) / 2
        return np.logaddexp.reduce(device.get(kinds), axis=0) - np.log(len(KINDS))
