"""Find the poses of a whole data set."""

import numpy as np

from cryorient.alignment.adaptation import adapt
from cryorient.alignment.model import LikelihoodModel
from cryorient.geometry import Poses
from cryorient.particles import Particles

# No particle is found again from a quick score as low as this.
HOPELESS_SCORE = -12.0


def predict_poses(model: LikelihoodModel, particles: Particles) -> Poses:
    """A quick search of every image, then a thorough one of those left in doubt."""
    search, prior = adapt(model, particles)
    rows = particles.storage_order
    found = search.align_all("Predicting", rows, prior, search.quick)[np.argsort(rows)]
    doubtful = rows[(found["doubtful"] & (found["particle_score"] > HOPELESS_SCORE))[rows]]
    if len(doubtful):
        again = search.align_all("Searching again where in doubt", doubtful, prior, search.thorough)
        as_good = again["score"] > found["score"][doubtful] - 1
        found[doubtful[as_good]] = again[as_good]
    search.reader.report_unusable("given zero confidence")
    return search.as_poses(found)
