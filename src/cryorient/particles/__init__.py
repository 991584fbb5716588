"""The one way in. File formats, dialects, units and the contrast sign are settled here."""

from cryorient.particles.batch import Batch
from cryorient.particles.particles import Particles
from cryorient.particles.reading import read_particles

__all__ = ["Batch", "Particles", "read_particles"]
