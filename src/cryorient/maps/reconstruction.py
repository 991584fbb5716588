"""Stream particles into one or several sets of Fourier sums, reading each image once."""

from collections.abc import Sequence
from dataclasses import dataclass


from cryorient.arrays import Array
from cryorient.compute.memory import require_memory
from cryorient.compute.progress import progress
from cryorient.compute.threads import parallel_map, pieces
from cryorient.errors import InputError
from cryorient.geometry import Poses
from cryorient.maps.backprojection import FourierSums
from cryorient.maps.inversion import inversion_bytes
from cryorient.particles.spectra import SpectrumReader

# Each batch sweeps the whole grid through the cache, so it should not be far smaller than the grid.
BATCH_BYTES_PER_GRID_BYTE = 0.3
SMALLEST_BATCH_BYTES = 64e6
PIXELS_PER_TASK = 1 << 20


@dataclass(frozen=True)
class Target:
    """One map to build: a pose and a weight (n,) for every particle."""

    poses: Poses
    weights: Array


def backproject(reader: SpectrumReader, targets: Sequence[Target]) -> list[FourierSums]:
    """The folded Fourier sums of each target."""
    particles, grid = reader.particles, reader.grid
    grid_bytes = FourierSums.bytes_needed(grid.box)
    batch_bytes = max(BATCH_BYTES_PER_GRID_BYTE * grid_bytes, SMALLEST_BATCH_BYTES)
    require_memory(
        len(targets) * grid_bytes + max(1.2 * batch_bytes, inversion_bytes(grid.box)),
        f"{particles.path}: reconstruction in a box of {grid.box}",
        "pass a smaller --box to work on coarser pixels",
    )
    all_sums = [FourierSums(grid.box) for _ in targets]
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
        raise InputError(f"{particles.path}: a map would have no usable particle of non-zero weight")
    parallel_map(FourierSums.fold, all_sums)
    return all_sums


def _read_in_parallel(reader: SpectrumReader, rows: Array, buffer: Array) -> Array:
    tasks = pieces(len(rows), PIXELS_PER_TASK // reader.grid.box**2)
    parallel_map(lambda piece: reader.read(rows[piece], buffer[piece]), tasks)
    return buffer[: len(rows)]
