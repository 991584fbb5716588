"""A model made ready for screening: one reference for each half set."""

from dataclasses import dataclass, replace

import numpy as np

from cryorient.alignment.model import LikelihoodModel
from cryorient.alignment.plan import SignalProfile
from cryorient.maps.denoising import denoise
from cryorient.maps.postprocessing import HalfMaps
from cryorient.maps.projection import padded_transform
from cryorient.maps.volume import Map

# Images are aligned out to this share of the resolution that they are expected to reach.
BAND_SHARE = 0.72
NARROWEST_BAND = 6


@dataclass(frozen=True)
class Reference:
    """What every data set is aligned to and compared with.

    Attributes:
        references: the model's half maps, each denoised with none of the other's density.
    """

    model: LikelihoodModel
    halves: HalfMaps
    references: tuple[Map, Map]
    profile: SignalProfile

    @classmethod
    def of(cls, model: LikelihoodModel) -> "Reference":
        first, second = model.half_maps
        noise, pixel_size = (first.density - second.density) / 2**0.5, first.pixel_size_angstrom
        references = []
        for half in model.half_maps:
            # Two maps whose mean is this half, and whose difference has the spectrum of its noise.
            pair = (Map(half.density + sign * noise, pixel_size) for sign in (1, -1))
            references.append(
                denoise(next(pair), next(pair), model.mask, model.fsc / (2 - model.fsc))
            )
        limit = min(model.band, model.grid.box / 2)
        transform = padded_transform(model.reference, limit)
        profile = SignalProfile.measure(transform, model.statistics, limit)
        return cls(
            model, HalfMaps(first, second, model.mask), (references[0], references[1]), profile
        )

    def for_half(self, half: int, band: int) -> LikelihoodModel:
        """The model that one half set is aligned to, within a radius in cycles a box."""
        fsc = self.model.fsc * (np.arange(len(self.model.fsc)) < band)
        return replace(self.model, reference=self.references[half], fsc=fsc)

    def band_for(self, particles: int, pixel_size_angstrom: float) -> int:
        """A radius, in cycles a box, well short of where their half maps will agree."""
        radii = np.maximum(np.arange(len(self.profile.signal)), 1)
        # An image gives a shell π·r of its 2π·r² samples, and the mask removes noise around it.
        ratio = (
            particles / 2 * len(self.model.symmetry) * self.profile.signal / (2 * np.pi * radii**2)
        )
        ratio /= np.mean(self.model.mask.density**2)
        reached = max(np.flatnonzero(ratio / (1 + ratio) > 0.25), default=0) + 1
        nyquist = self.model.grid.side_angstrom / (2 * pixel_size_angstrom)
        return max(int(BAND_SHARE * min(reached, nyquist)), NARROWEST_BAND)
