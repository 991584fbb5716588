"""What the likelihood estimator learns, and its stored form.

An image's transform is F = a·c·exp(2πi k·o)·V(R·k) + noise, for the CTF c, the reference V and a
contrast factor a near 1.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, fields
from typing import Any

import numpy as np

from cryorient.alignment.origin_prior import OriginPrior
from cryorient.arrays import Array
from cryorient.geometry import PointGroup, point_group
from cryorient.imaging import Grid
from cryorient.maps.volume import Map

FEWEST_SHELLS = 4
_MAPS = ("reference", "half_map_1", "half_map_2", "mask")
_SPECTRA = ("power", "noise", "ctf_power")


@dataclass(frozen=True)
class ImageStatistics:
    """What a data set's images are like, once `NormalisingReader` has scaled them.

    Attributes:
        power: (shells,) the mean of |F|².
        noise: (shells,) the variance of what the reference does not explain.
        ctf_power: (shells,) the mean of c².
        contrast_mean, contrast_sd: of the factor a.
    """

    power: Array
    noise: Array
    ctf_power: Array
    contrast_mean: float
    contrast_sd: float


@dataclass(frozen=True)
class LikelihoodModel:
    """A molecule, and how it shows in images.

    Attributes:
        reference: the denoised map that images are aligned to.
        half_maps, mask: what it was made from, on the same grid.
        fsc: (shells,) between the masked half maps; zero from where they stop agreeing.
        view_density: at `healpix_views`, relative to a uniform distribution.
    """

    symmetry: PointGroup
    reference: Map
    half_maps: tuple[Map, Map]
    mask: Map
    fsc: Array
    statistics: ImageStatistics
    origins: OriginPrior
    view_density: Array

    @property
    def grid(self) -> Grid:
        return self.reference.grid

    @property
    def band(self) -> int:
        """The radius, in cycles a box, within which the reference holds signal."""
        return int(np.count_nonzero(self.fsc))

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Settings for JSON, and arrays."""
        maps = zip(_MAPS, (self.reference, *self.half_maps, self.mask), strict=True)
        arrays = {name: stored.density for name, stored in maps}
        arrays |= {name: getattr(self.statistics, name) for name in _SPECTRA}
        arrays |= {"fsc": self.fsc, "view_density": self.view_density}
        settings = {
            "symmetry": self.symmetry.name,
            "pixel_size_angstrom": self.grid.pixel_size_angstrom,
            "contrast_mean": self.statistics.contrast_mean,
            "contrast_sd": self.statistics.contrast_sd,
            "origins": asdict(self.origins),
        }
        return settings, arrays

    @classmethod
    def from_stored(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]
    ) -> "LikelihoodModel":
        """The reverse of `to_stored`. Damage raises KeyError, TypeError or ValueError."""
        grid = Grid(len(arrays["reference"]), float(settings["pixel_size_angstrom"]))
        views = 12 * max(math.isqrt(len(arrays["view_density"]) // 12), 1) ** 2
        shapes: dict[str, tuple[int, ...]] = {"view_density": (views,)}
        shapes |= dict.fromkeys(_MAPS, (grid.box,) * 3)
        shapes |= dict.fromkeys((*_SPECTRA, "fsc"), (grid.box // 2 + 1,))
        for name, shape in shapes.items():
            if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
                raise ValueError(f"{name} is not a finite array of shape {shape}")
        contrast = float(settings["contrast_mean"]), float(settings["contrast_sd"])
        origins = OriginPrior(*(float(settings["origins"][f.name]) for f in fields(OriginPrior)))
        positive = [*contrast, origins.sd_angstrom, origins.range_angstrom]
        positive += [arrays[name].min() for name in (*_SPECTRA, "view_density")]
        if (
            not np.isfinite(astuple(origins)).all()
            or np.count_nonzero(arrays["fsc"]) < FEWEST_SHELLS
        ):
            raise ValueError("the origins are not finite, or the reference is empty")
        if not all(0 < value < math.inf for value in positive):
            raise ValueError("a variance or density is not positive")
        reference, first, second, mask = (
            Map(arrays[name].astype(np.float32, copy=False), grid.pixel_size_angstrom)
            for name in _MAPS
        )
        return cls(
            point_group(settings["symmetry"]),
            reference,
            (first, second),
            mask,
            arrays["fsc"],
            ImageStatistics(arrays["power"], arrays["noise"], arrays["ctf_power"], *contrast),
            origins,
            arrays["view_density"],
        )
