"""Reconstruct one or several maps from particles, reading each image once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.memory import require_memory
from cryorient.compute.progress import progress
from cryorient.compute.threads import parallel_map, pieces
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, Poses
from cryorient.maps.backprojection import FourierSums
from cryorient.maps.fsc import THRESHOLDS, MapComparison, compare_maps
from cryorient.maps.inversion import inversion_bytes, invert
from cryorient.maps.symmetry_axes import better_setting
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.metadata import CONFIDENCE
from cryorient.particles.spectra import SpectrumReader

# Each batch sweeps the whole grid through the cache, so it should not be far smaller than the grid.
BATCH_BYTES_PER_GRID_BYTE = 0.3
SMALLEST_BATCH_BYTES = 64e6
PIXELS_PER_TASK = 1 << 20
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
    reader = SpectrumReader(particles, particles.grid.with_box(box))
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
    reader: SpectrumReader, targets: Sequence[Target], group: PointGroup
) -> list[FourierSums]:
    """The folded Fourier sums of each target. The first's poses must fit the group's axes."""
    particles, grid = reader.particles, reader.grid
    grid_bytes = FourierSums.bytes_needed(grid.box)
    batch_bytes = max(BATCH_BYTES_PER_GRID_BYTE * grid_bytes, SMALLEST_BATCH_BYTES)
    require_memory(
        len(targets) * grid_bytes + max(1.2 * batch_bytes, inversion_bytes(grid.box)),
        f"{particles.path}: reconstruction in a box of {grid.box}",
        "pass a smaller --box to work on coarser pixels",
    )
    all_sums = [FourierSums(grid) for _ in targets]
    buffer = reader.empty(min(int(batch_bytes / reader.empty(1).nbytes) + 1, len(particles)))
    order = particles.storage_order
    with progress("Reconstructing", len(particles)) as advance:
        for batch in pieces(len(particles), len(buffer)):
            rows = order[batch]
            spectra = _read_in_parallel(reader, rows, buffer)
            magnifications = reader.magnifications[reader.group_index[rows]]
            for sums, target in zip(all_sums, targets, strict=True):
                poses = target.poses[rows]
                planes = poses.rotations[:, :, :2] @ magnifications
                origins = poses.origins_angstrom / grid.side_angstrom % 1
                sums.insert(spectra, reader.disc, planes, origins, target.weights[rows])
            advance(len(rows))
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


def _read_in_parallel(reader: SpectrumReader, rows: Array, buffer: Array) -> Array:
    tasks = pieces(len(rows), PIXELS_PER_TASK // reader.grid.box**2)
    parallel_map(lambda piece: reader.read(rows[piece], buffer[piece]), tasks)
    return buffer[: len(rows)]
