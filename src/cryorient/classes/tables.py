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
from cryorient.particles.metadata import TYPICAL_MICROSCOPE, Metadata, plain_optics

QUALITY = "cryorientQuality"


def classified_particles(result: Classification) -> Particles:
    """The input's table with each particle's class, alignment and quality.

    The pose takes the image onto its class average, seen along z: the tilt is 0°, or 180° for a
    mirror image. An unusable particle is in class 0.
    """
    mirror = result.by_input_row(result.assignment.mirror)
    rotations = np.zeros((len(mirror), 3, 3))
    rotations[:, :2, :2] = plane_transforms(
        mirror, result.by_input_row(result.assignment.angle_radians).astype(float)
    )
    rotations[:, 2, 2] = np.where(mirror, -1, 1)
    particles = result.particles.with_poses(
        Poses(rotations, result.by_input_row(result.origins_angstrom))
    )
    columns = {
        "rlnClassNumber": result.by_input_row(result.assignment.label + 1),
        QUALITY: result.by_input_row(result.quality),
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
