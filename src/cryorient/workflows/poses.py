"""`train` and `predict`."""

from pathlib import Path

from cryorient.arrays import PathArg
from cryorient.cesped.entry import symmetry_for
from cryorient.compute.outputs import staged
from cryorient.compute.threads import use_threads
from cryorient.geometry import PointGroup
from cryorient.particles import Particles
from cryorient.particles.reading import as_particles
from cryorient.poses.estimator import Estimator
from cryorient.poses.likelihood import LikelihoodEstimator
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
        particles = as_particles(particles)
        inputs = particles.files if isinstance(model, Estimator) else [model, *particles.files]
        if output:
            particles.check_output_name(Path(output))
        with staged([output] if output else [], overwrite=overwrite, inputs=inputs) as drafts:
            predicted = particles.with_poses(estimator.predict(particles))
            if output:
                predicted.write(drafts[0], Path(output).suffix)
    return predicted
