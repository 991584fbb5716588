"""`train`, `predict` and `refine`."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path

from cryorient.arrays import PathArg
from cryorient.cesped.entry import symmetry_for
from cryorient.compute.outputs import staged
from cryorient.compute.threads import use_threads
from cryorient.geometry import PointGroup, Poses
from cryorient.particles import Particles
from cryorient.particles.reading import as_particles
from cryorient.poses.estimator import Estimator
from cryorient.poses.likelihood import LikelihoodEstimator
from cryorient.poses.likelihood.estimator import USUAL_RANGE_DEGREES
from cryorient.poses.methods import estimator_class, load_estimator


def train(
    particles: Particles | PathArg,
    output: PathArg | None = None,
    *,
    symmetry: str | PointGroup | None = None,
    method: str = "likelihood",
    box: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
) -> LikelihoodEstimator:
    """Fit an estimator to particles with poses.

    Args:
        symmetry: by default that of the CESPED entry which the particles are half of, or C1.
        box: resample the images to this many pixels.
        seed: for the split into half sets, where the table has none.
    """
    with use_threads(threads):
        particles = as_particles(particles)
        estimator = estimator_class(method)(symmetry_for(particles, symmetry), box=box, seed=seed)
        with staged(
            [output] if output else [], overwrite=overwrite, inputs=particles.files
        ) as drafts:
            estimator.fit(particles)
            if drafts:
                estimator.write(drafts[0])
    return estimator


def predict(
    model: Estimator | PathArg,
    particles: Particles | PathArg,
    output: PathArg | None = None,
    *,
    threads: int | None = None,
    overwrite: bool = False,
) -> Particles:
    """The same particles with predicted angles, origins and `rlnParticleFigureOfMerit`.

    Poses that the particles already have are not read. `output` ends in `.star`, or in `.cs` for
    particles that came from one.
    """
    with use_threads(threads):
        estimator = model if isinstance(model, Estimator) else load_estimator(model)
        return _give_poses(estimator.predict, model, particles, output, overwrite)


def refine(
    model: LikelihoodEstimator | PathArg,
    particles: Particles | PathArg,
    output: PathArg | None = None,
    *,
    range_degrees: float = USUAL_RANGE_DEGREES,
    threads: int | None = None,
    overwrite: bool = False,
) -> Particles:
    """Polish poses from any source with a likelihood model, and find their origins.

    Args:
        range_degrees: how far from each given rotation to look for a better start.
    """
    with use_threads(threads):
        estimator = (
            model if isinstance(model, LikelihoodEstimator) else LikelihoodEstimator.load(model)
        )
        polish = partial(estimator.refine, range_degrees=range_degrees)
        return _give_poses(polish, model, particles, output, overwrite)


def _give_poses(
    find: Callable[[Particles], Poses],
    model: object,
    particles: Particles | PathArg,
    output: PathArg | None,
    overwrite: bool,
) -> Particles:
    particles = as_particles(particles)
    inputs = [model, *particles.files] if isinstance(model, str | PathLike) else particles.files
    if output:
        particles.check_output_name(Path(output))
    with staged([output] if output else [], overwrite=overwrite, inputs=inputs) as drafts:
        posed = particles.with_poses(find(particles))
        if output:
            posed.write(drafts[0], Path(output).suffix)
    return posed
