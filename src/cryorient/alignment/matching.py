"""From particle scores to the chance that an image is the molecule."""

import numpy as np
from scipy import special

from cryorient.arrays import Array
from cryorient.geometry import Poses

# Behind the confidence, which must not depend on what else is in the file.
USUAL_PARTICLE_SHARE = 0.9
SHARE_RANGE = (0.05, 0.98)


def particle_chances(scores: Array, share: float = USUAL_PARTICLE_SHARE) -> Array:
    """(n,) that each image is the molecule, where this share of all images are."""
    return special.expit(scores + special.logit(share))


def likely_particles(poses: Poses) -> Array:
    """(n,) which images are likelier the molecule than junk, given how much junk they hold."""
    scores, share = poses.particle_scores, 0.5
    if scores is None:
        return np.ones(len(poses), bool)
    for _ in range(50):
        share = float(np.clip(particle_chances(scores, share).mean(), *SHARE_RANGE))
    return particle_chances(scores, share) > 0.5
