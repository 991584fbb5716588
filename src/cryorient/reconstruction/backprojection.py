"""Reconstruct one or several maps from particles, reading each image once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.cluster import has_cluster, map_shares
from cryorient.compute.devices import CPU, Device, choose_device
from cryorient.compute.lanes import WIDTH
from cryorient.compute.memory import require_memory
from cryorient.compute.progress import Advance
from cryorient.compute.threads import parallel_map, same_threads, split
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, Poses, rotations_from_euler
from cryorient.imaging import Grid
from cryorient.imaging.disc import FourierDisc
from cryorient.maps.fsc import THRESHOLDS, MapComparison, compare_maps
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.fourier import FourierReader
from cryorient.particles.metadata import CONFIDENCE
from cryorient.reconstruction.accumulator import FourierSums
from cryorient.reconstruction.inversion import inversion_bytes, invert
from cryorient.reconstruction.symmetry_check import better_setting

# Each batch sweeps the whole grid through the cache, so it should not be far smaller than the grid.
BATCH_BYTES_PER_GRID_BYTE = 0.3
SMALLEST_BATCH_BYTES = 64e6
PIXELS_PER_TASK = 1 << 20
INSERTION_SECONDS_PER_PIXEL = 4e-9
# Bias leaks a little past the edge of the band that was aligned.
SHELLS_PAST_ALIGNMENT = 2


@dataclass(frozen=True)
class Target:
    """One map to build: a pose and a weight (n,) for every particle."""

    poses: Poses
    weights: Array


@dataclass(frozen=True)
class Reconstruction:
    """A map and, if they were asked for, its half maps and their unmasked comparison."""

    map: Map
    symmetry: PointGroup
    particles_used: int
    half_maps: tuple[Map, Map] | None = None
    halves_compared: MapComparison | None = None
    aligned_resolution_angstrom: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The half maps' resolutions are None where alignment alone could have produced them."""
        grid, aligned = self.map.grid, self.aligned_resolution_angstrom
        result: dict[str, Any] = {"particles": self.particles_used, "symmetry": self.symmetry.name}
        result |= asdict(grid)
        if self.halves_compared is None:
            return result
        halves = self.halves_compared.to_dict()
        for name, threshold in THRESHOLDS.items():
            reached = grid.side_angstrom / self.halves_compared.fsc.resolution_angstrom(threshold)
            if aligned and reached < grid.side_angstrom / aligned + SHELLS_PAST_ALIGNMENT:
                halves[f"resolution_{name}_angstrom"] = None
                halves[f"limited_by_nyquist_{name}"] = False
        return result | {"aligned_resolution_angstrom": aligned, "halves": halves}


def reconstruct_map(
    particles: Particles,
    group: PointGroup,
    *,
    halves: bool,
    confidence_weights: bool,
    box: int | None,
    seed: int,
) -> Reconstruction:
    poses = particles.poses
    if confidence_weights and poses.confidence is None:
        raise InputError(f"{particles.path}: has no {CONFIDENCE} to weight by")
    weights = poses.weights if confidence_weights else np.ones(len(poses))
    reader = FourierReader(particles, particles.grid.with_box(box))
    shares = particles.halves(seed) == np.arange(2)[:, None] if halves else [1]
    sums = backproject(reader, [Target(poses, weights * share) for share in shares], group)
    used = int(np.count_nonzero(weights[~reader.unusable]))
    if not halves:
        return Reconstruction(invert(sums[0], group), group, used)
    first, second = (invert(half, group) for half in sums)
    sums[0].voxels += sums.pop().voxels
    whole, comparison = invert(sums.pop(), group), compare_maps(first, second)
    return Reconstruction(
        whole, group, used, (first, second), comparison, poses.aligned_resolution_angstrom
    )


def backproject(
    reader: FourierReader, targets: Sequence[Target], group: PointGroup
) -> list[FourierSums]:
    """The folded Fourier sums of each target. The first's poses must fit the group's axes."""
    particles = reader.particles
    _require_memory(reader, len(targets))
    work = partial(_sum_share, reader, targets)
    shares = map_shares("Reconstructing", work, particles.storage_order, large_results=True)
    all_sums, reader.unusable = next(shares)
    for more_sums, unusable in shares:
        reader.unusable = reader.unusable | unusable
        for sums, more in zip(all_sums, more_sums, strict=True):
            sums.voxels += more.voxels
    reader.report_unusable("left out")
    if not all(target.weights[~reader.unusable].any() for target in targets):
        raise InputError(
            f"{particles.path}: a map would have no usable particle of non-zero weight"
        )
    parallel_map(FourierSums.fold, all_sums)
    alike = [s for s, t in zip(all_sums, targets, strict=True) if t.poses is targets[0].poses]
    if better := better_setting(alike, group):
        axis = " (two-fold on y, as in cryoSPARC)" if better.name.endswith("Y") else ""
        raise InputError(
            f"{particles.path}: the poses show symmetry {better}{axis}, "
            f"which is {group} on other axes; pass --symmetry {better}"
        )
    return all_sums


@same_threads()
def _sum_share(
    reader: FourierReader, targets: Sequence[Target], rows: Array, advance: Advance
) -> tuple[list[FourierSums], Array]:
    """Each target's sums over some rows, and (n,) the particles that were found unusable."""
    grid, per_task = reader.grid, PIXELS_PER_TASK // reader.grid.box**2
    _require_memory(reader, len(targets))
    device = choose_device(
        "back-projection",
        INSERTION_SECONDS_PER_PIXEL * grid.box**2 * len(rows) * len(targets),
        _trial,
        len(targets) * FourierSums.bytes_needed(grid.box),
    )
    all_sums = [FourierSums(grid, device) for _ in targets]

    def insert(own: Array, spectra: Array) -> None:
        magnifications = reader.magnifications[reader.group_index[own]]
        for sums, target in zip(all_sums, targets, strict=True):
            poses = target.poses[own]
            planes = poses.rotations[:, :, :2] @ magnifications
            origins = poses.origins_angstrom / grid.side_angstrom % 1
            sums.insert(spectra, reader.disc, planes, origins, target.weights[own])
        advance(len(own))

    if device is CPU:
        buffer = reader.empty(min(int(_batch_bytes(grid) / reader.empty(1).nbytes) + 1, len(rows)))
        for batch in split(rows, len(buffer)):
            parts = zip(split(batch, per_task), split(buffer[: len(batch)], per_task), strict=True)
            parallel_map(lambda part: reader.read(part[0], out=part[1]), parts)
            insert(batch, buffer[: len(batch)])
    else:
        tasks = split(rows, per_task * device.batch_factor)
        parallel_map(lambda own: insert(own, reader.read(own, device).transforms), tasks)
    return [sums.to_host() for sums in all_sums], reader.unusable


def _trial(device: Device) -> Array:
    """The sums of a few random images."""
    rng, sums, disc = np.random.default_rng(0), FourierSums(Grid(8, 1), device), FourierDisc.of(8)
    spectra = rng.random((2, len(disc), 3, WIDTH), np.float32)
    planes = rotations_from_euler(rng.uniform(0, 360, (2, 3)))[:, :, :2]
    sums.insert(spectra, disc, planes, rng.random((2, 2)), rng.random(2))
    return sums.to_host().voxels


def _batch_bytes(grid: Grid) -> float:
    return max(BATCH_BYTES_PER_GRID_BYTE * FourierSums.bytes_needed(grid.box), SMALLEST_BATCH_BYTES)


def _require_memory(reader: FourierReader, maps: int) -> None:
    box = reader.grid.box
    grids = maps * (3 if has_cluster() else 1)  # a worker's sums arrive, and are decoded
    require_memory(
        grids * FourierSums.bytes_needed(box)
        + max(1.2 * _batch_bytes(reader.grid), inversion_bytes(box)),
        f"{reader.particles.path}: reconstruction in a box of {box}",
        "pass a smaller --box to work on coarser pixels",
    )
