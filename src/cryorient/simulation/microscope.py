"""Noisy particle images of a map, with known poses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from cryorient.arrays import Array
from cryorient.compute.progress import progress
from cryorient.compute.threads import parallel_map, pieces, thread_count
from cryorient.errors import InputError
from cryorient.geometry import euler_from_rotations, rotations_from_euler, rotations_from_views
from cryorient.imaging.disc import FourierDisc
from cryorient.limits import MAX_PARTICLES
from cryorient.maps.projection import padded_transform, slices
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles import metadata as labels
from cryorient.particles.metadata import Metadata
from cryorient.particles.optics import read_ctf
from cryorient.simulation.contaminants import JUNK_KINDS, junk_maps
from cryorient.simulation.roughness import Roughness

PARTICLES_PER_MICROGRAPH = 100
DEFOCUS_RANGE_ANGSTROM = (8000, 22000)
PIXELS_PER_TASK = 1 << 19
IMAGES_FOR_SNR = 256
JUNK_LABEL = "cryorientSimulatedJunk"  # 0 for a particle, or the number of one of `JUNK_KINDS`


@dataclass(frozen=True)
class Microscope:
    """How to image a map: `count` particles at var(signal) / var(noise) = `snr`.

    `junk_share` of the images show junk instead, as the column `cryorientSimulatedJunk` says.
    With `roughness`, the SNR is that of a particle before its own blur, without its neighbours.
    """

    count: int
    snr: float
    shift_sd_angstrom: float
    with_ctf: bool
    junk_share: float = 0.0
    roughness: Roughness | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_PARTICLES:
            raise InputError(f"--particles must be from 1 to {MAX_PARTICLES:,}, not {self.count}")
        if not 0 < self.snr < math.inf:
            raise InputError(f"--snr must be positive, not {self.snr}")
        if not 0 <= self.junk_share <= 1:
            raise InputError(f"--junk must be from 0 to 1, not {self.junk_share}")
        if not 0 <= self.shift_sd_angstrom < math.inf:
            raise InputError(f"--shift must be zero or more, not {self.shift_sd_angstrom}")

    def draw_table(
        self, density: Map, stack_name: str, half: int, rng: np.random.Generator
    ) -> Metadata:
        """Random poses, and a defocus for each micrograph."""
        n = self.count
        micrograph = np.arange(n) // PARTICLES_PER_MICROGRAPH
        tilt = np.degrees(np.arccos(rng.uniform(-1, 1, n)))
        rot, psi = rng.uniform(-180, 180, (2, n))
        if self.roughness:
            views = rotations_from_euler(np.c_[rot, tilt, psi])[..., 2]
            favoured = rotations_from_views(self.roughness.favour_views(views, rng))
            rot, tilt, _ = euler_from_rotations(favoured).T
        columns: dict[str, object] = {
            "rlnImageName": [f"{number:06d}@{stack_name}" for number in range(1, n + 1)],
            "rlnMicrographName": [f"micrograph_{half}_{number:05d}.mrc" for number in micrograph],
            "rlnOpticsGroup": np.ones(n, int),
            "rlnRandomSubset": np.full(n, half + 1),
            "rlnMaxValueProbDistribution": np.ones(n),
            **dict(zip(labels.ANGLES, (rot, tilt, psi), strict=True)),
            **dict(zip(labels.ORIGINS, rng.normal(0, self.shift_sd_angstrom, (2, n)), strict=True)),
        }
        if self.with_ctf:
            defocus = rng.uniform(*DEFOCUS_RANGE_ANGSTROM, n)[micrograph] + rng.normal(0, 150, n)
            astigmatism, angle = rng.uniform((0, -90), (400, 90), (n, 2))[micrograph].T
            columns["rlnDefocusU"], columns["rlnDefocusV"] = (
                defocus + astigmatism,
                defocus - astigmatism,
            )
            columns["rlnDefocusAngle"] = angle
        if self.junk_share:
            is_junk = rng.permutation(n) < round(self.junk_share * n)
            columns[JUNK_LABEL] = is_junk * rng.integers(1, len(JUNK_KINDS) + 1, n)
            columns["rlnMaxValueProbDistribution"] = 1.0 - is_junk
        return Metadata(Path(stack_name), pa.table(columns), labels.plain_optics(density.grid))

    def images(
        self, density: Map, table: Metadata, rng: np.random.Generator, states: Sequence[Map] = ()
    ) -> Iterator[Array]:
        """Batches (n, box, box) for a table from `draw_table`, in noise of variance 1.

        Args:
            states: shapes of the map, of which each particle takes one at random.
        """
        grid, poses, ctf = density.grid, Particles(table).poses, read_ctf(table)
        shapes, rough = states or [density], self.roughness
        maps = [*shapes, *(junk_maps(density, rng) if self.junk_share else [])]
        transforms, disc = list(map(padded_transform, maps)), FourierDisc.of(grid.box)
        junk = table.numbers(JUNK_LABEL, 0).astype(int)
        state = rng.integers(len(states), size=len(junk)) if states else np.zeros_like(junk)
        kinds = np.where(junk, junk + len(shapes) - 1, state)
        if rough and ctf is not None:
            error = rng.normal(0, rough.defocus_error_angstrom, len(junk))
            u, v = ctf.defocus_u_angstrom + error, ctf.defocus_v_angstrom + error
            ctf = replace(ctf, defocus_u_angstrom=u, defocus_v_angstrom=v)

        def project(piece: slice, every_kind: bool = False) -> Array:
            planes = poses.rotations[piece, :, :2]
            values = slices(transforms[0], planes, disc.frequencies)
            for kind, transform in enumerate(transforms[1:] if every_kind else [], 1):
                chosen = kinds[piece] == kind
                values[chosen] = slices(transform, planes[chosen], disc.frequencies)
            values *= disc.shift_factors(poses.origins_angstrom[piece] / grid.side_angstrom)
            values = values.reshape(len(values), -1)
            if ctf is not None:
                values *= ctf[piece].evaluate(disc.flat / grid.side_angstrom)
            return disc.to_images(values)

        size = PIXELS_PER_TASK // grid.box**2
        first = parallel_map(project, pieces(min(self.count, IMAGES_FOR_SNR), size))
        scale = math.sqrt(self.snr / np.concatenate(first).var())

        def image(task: tuple[slice, np.random.Generator]) -> Array:
            signal = project(task[0], every_kind=True)
            if rough:
                return rough.images(
                    scale * signal, None if ctf is None else ctf[task[0]], grid, task[1]
                )
            return scale * signal + task[1].standard_normal(signal.shape, np.float32)

        tasks = pieces(self.count, size)
        with progress("Simulating", self.count) as advance:
            for group in pieces(len(tasks), 8 * thread_count()):
                seeded = zip(tasks[group], rng.spawn(len(tasks[group])), strict=True)
                for batch in parallel_map(image, seeded):
                    advance(len(batch))
                    yield batch
