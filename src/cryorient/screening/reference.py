"""A model made ready for screening: one reference for each half set."""

from dataclasses import dataclass

import numpy as np

from cryorient.alignment.plan import SignalProfile
from cryorient.maps.postprocessing import HalfMaps
from cryorient.maps.volume import Map
from cryorient.refinement.model import LikelihoodModel

# Images are aligned out to this fraction of the resolution that they are expected to reach.
BAND_FRACTION = 0.72
NARROWEST_BAND = 6  # shells


@dataclass(frozen=True)
class Reference:
    """What every data set is aligned to and compared with.

    Attributes:
        references: the model's half maps, each denoised with none of the other's density.
    """

    model: LikelihoodModel
    references: tuple[Map, Map]
    profile: SignalProfile

    @classmethod
    def of(cls, model: LikelihoodModel) -> "Reference":
        references = model.half_reference(0), model.half_reference(1)
        return cls(model, references, model.image_model(model.reference).profiles[0])

    @property
    def halves(self) -> HalfMaps:
        return self.model.halves

    def band_for(self, particles: int, pixel_size_angstrom: float) -> int:
        """A radius, in Fourier pixels, well short of where their half maps will agree."""
        radii = np.maximum(np.arange(len(self.profile.signal)), 1)
        # An image gives a shell π·r of its 2π·r² samples, and the mask removes noise around it.
        ratio = (
            particles / 2 * len(self.model.symmetry) * self.profile.signal / (2 * np.pi * radii**2)
        )
        ratio /= np.mean(self.halves.mask.density**2)
        reached = max(np.flatnonzero(ratio / (1 + ratio) > 0.25), default=0) + 1
        nyquist = self.model.grid.side_angstrom / (2 * pixel_size_angstrom)
        return max(int(BAND_FRACTION * min(reached, nyquist)), NARROWEST_BAND)
