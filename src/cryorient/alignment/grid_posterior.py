"""Each image's whole posterior over a grid of rotations."""

import numpy as np

from cryorient.alignment.image_model import ImageModel
from cryorient.alignment.origin_prior import OriginPrior
from cryorient.alignment.plan import THOROUGH
from cryorient.alignment.search import GlobalSearch
from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map, split
from cryorient.particles.sources import ParticleSource


def grid_posterior(
    images: ParticleSource, model: ImageModel, origins: OriginPrior, rotations: Array, nside: int
) -> tuple[Array, Array]:
    """Probabilities (n, views·psi), summed over shifts, and (n,) which images were usable.

    Args:
        rotations: (views, psi, 3, 3) from `so3_grid`, whose views have this `nside`.
    """
    images, (views, psi_count) = images.within(model.radius), rotations.shape[:2]
    plan, search = model.profiles[0].plan_grid(THOROUGH, nside), GlobalSearch(origins)
    grid = model.grid_of(0, plan, rotations[:, 0, :, 2], psi_count)
    trial_shifts, count = search.trial_shifts(model, 0, plan), len(images.particles)
    probabilities = np.zeros((count, views * psi_count), np.float32)

    def fill(rows: Array) -> Array:
        batch = images.weighted(model.noise.weigh).read(rows)
        for row, image, shifts in zip(rows, batch.transforms, trial_shifts(batch), strict=True):
            # Each shift counts as an image, so that the best does not hide the others.
            copies, total = np.repeat(image[None], len(shifts), axis=0), np.float32(-np.inf)
            for cells in grid.score(copies, list(shifts[:, None])):
                total = np.logaddexp(total, np.logaddexp.reduce(cells.scores[:, :, 0]))
            scores = np.swapaxes(total, 1, 2).ravel()[: views * psi_count]
            probabilities[row] = np.exp(np.maximum(scores - scores.max(), -80))
            probabilities[row] /= probabilities[row].sum(dtype=float)
        return batch.usable

    usable = parallel_map(fill, split(np.arange(count), search.images_per_task))
    return probabilities, np.concatenate(usable)
