"""A classification as RELION's tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from cryorient.classes.classification import Classification
from cryorient.diffusion.vector import plane_transforms
from cryorient.geometry import Poses
from cryorient.io.star import with_columns
from cryorient.particles import Particles
from cryorient.particles.metadata import PARTICLE_SCORE, TYPICAL_MICROSCOPE, Metadata, plain_optics

QUALITY = "cryorientQuality"
UNUSABLE_SCORE = -1000.0  # below any bound that a user would set


def classified_particles(result: Classification) -> Particles:
    """The input's table with each particle's class, alignment and scores.

    The pose takes the image onto its class average, seen along z: only psi and the origin are
    not zero. An unusable particle is in class 0.
    """
    angles = result.by_input_row(result.assignment.angle_radians).astype(float)
    rotations = np.tile(np.eye(3), (len(angles), 1, 1))
    rotations[:, :2, :2] = plane_transforms(np.zeros(len(angles), bool), angles)
    origins_angstrom = result.class_origins * result.particles.grid.side_angstrom
    particles = result.particles.with_poses(Poses(rotations, result.by_input_row(origins_angstrom)))
    columns = {
        "rlnClassNumber": result.by_input_row(result.assignment.label + 1),
        QUALITY: result.by_input_row(result.quality),
        PARTICLE_SCORE: result.by_input_row(result.particle_scores, UNUSABLE_SCORE),
    }
    return replace(
        particles, metadata=replace(particles.metadata, rows=with_columns(particles.table, columns))
    )


def class_table(result: Classification, stack_name: str) -> Metadata:
    """One row for each class average in the stack."""
    sizes = result.class_sizes
    numbers = np.arange(1, len(sizes) + 1)
    names = [f"{number:06d}@{stack_name}" for number in numbers]
    rows = {
        "rlnImageName": names,
        "rlnReferenceImage": names,
        "rlnClassNumber": numbers,
        "rlnClassDistribution": sizes / sizes.sum(),
        "cryorientParticles": sizes,
        "rlnEstimatedResolution": result.class_resolutions_angstrom,
        PARTICLE_SCORE: result.class_scores,
        QUALITY: result.class_quality,
        "rlnOpticsGroup": np.ones_like(numbers),
    }
    optics = plain_optics(result.particles.grid, _commonest_microscope(result.particles.metadata))
    return Metadata(Path(stack_name), pa.table(rows), optics)


def _commonest_microscope(metadata: Metadata) -> dict[str, float]:
    """The voltage, Cs and amplitude contrast of the largest optics group."""
    row = (metadata.group_index == np.bincount(metadata.group_index).argmax()).argmax()
    return {
        label: float(metadata.numbers(label, typical)[row])
        for label, typical in TYPICAL_MICROSCOPE.items()
    }
