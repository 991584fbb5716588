"""Network estimators from the flat options of `train` and `benchmark`."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from torch import nn

from cryorient.errors import InputError
from cryorient.geometry import PointGroup
from cryorient.particles.preprocessing import Preprocessing
from cryorient.poses.networks.estimator import NetworkEstimator
from cryorient.poses.networks.presets import Image2SphereEstimator, preset_named
from cryorient.poses.networks.settings import Hardware

Settings = TypeVar("Settings")


def network_estimator(
    network: nn.Module | None,
    symmetry: PointGroup,
    box: int | None,
    seed: int,
    options: Mapping[str, Any],
) -> NetworkEstimator:
    """For a user's network, or with None for Image2Sphere. Each option replaces a setting."""
    left = dict(options)
    preset = preset_named(left.pop("preset", "small"))

    def changed(settings: Settings) -> Settings:
        names = [field.name for field in fields(settings)]  # type: ignore[arg-type]
        changes = {name: left.pop(name) for name in names if name in left}
        return replace(settings, **changes)  # type: ignore[type-var]

    if box is not None:
        left["box"] = box
    common: dict[str, Any] = {
        "preprocessing": changed(preset.preprocessing if network is None else Preprocessing()),
        "training": changed(preset.training),
        "hardware": changed(Hardware()),
        "seed": seed,
    }
    estimator: NetworkEstimator
    if network is None:
        estimator = Image2SphereEstimator(
            symmetry,
            architecture=changed(preset.architecture_for(symmetry)),
            pretrained=left.pop("pretrained", preset.pretrained),
            **common,
        )
    else:
        estimator = NetworkEstimator(network, symmetry, **common)
    if left:
        raise InputError(f"this method has no option {', '.join(left)}")
    return estimator
