"""`Particles`: a table of particles whose images are read on demand."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.threads import pieces
from cryorient.errors import InputError
from cryorient.geometry import Poses
from cryorient.imaging import Ctf, Grid, resample
from cryorient.io.mrc import read_images
from cryorient.particles.contrast import estimate_contrast_sign
from cryorient.particles.duplicates import find_molecules, image_keys
from cryorient.particles.halves import split_halves
from cryorient.particles.table import ParticleTable

log = logging.getLogger(__name__)

PIXELS_FOR_CONTRAST = 8_000_000


@dataclass(frozen=True)
class Batch:
    """Some particles, ready to use.

    Attributes:
        rows: (n,) their rows in the table.
        images: (n, box, box) float32 on one grid, with protein bright.
        usable: (n,) False where the image is NaN, infinite or constant, or the CTF is NaN. Such an
            image is all zeros.
        ctf: None if the table has no defocus.
        poses: None if the table has none, or they were not asked for.
    """

    rows: Array
    images: Array
    usable: Array
    ctf: Ctf | None
    poses: Poses | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Particles(ParticleTable):
    """Particles from `read_particles`. Stacks are first touched when something needs them.

    Attributes:
        stated_sign: +1 for bright particles or -1 for dark ones; None to estimate it.
    """

    stated_sign: int | None = None

    def __getitem__(self, rows: Array | slice | list[int]) -> Self:
        """A subset, by slice, row numbers or mask."""
        # A few images may not show the sign that the whole set shows.
        sign = None if self.stacks.faults or self.sign_is_unclear else self.contrast_sign
        return replace(super().__getitem__(rows), stated_sign=self.stated_sign or sign)

    @cached_property
    def molecules(self) -> Array:
        """(n,) for each row, the first that shows the same molecule, by image or by coordinates."""
        return find_molecules(self)

    @property
    def duplicates(self) -> Array:
        """(n,) which rows repeat the molecule of an earlier one, as symmetry-expanded rows do."""
        return self.molecules != np.arange(len(self))

    def halves(self, seed: int = 0) -> Array:
        """(n,) each particle's half, 0 or 1: `rlnRandomSubset`, or a seeded split by micrograph.

        Duplicates are always in one half.
        """
        return split_halves(self.metadata, image_keys(self), self.molecules, seed)

    @property
    def recorded_resolution_angstrom(self) -> float:
        """The finest detail that any image holds."""
        return 2 * self.grid.pixel_size_angstrom

    @property
    def sign_is_unclear(self) -> bool:
        """Whether the contrast is neither stated nor shown. Images are then read as stored."""
        return self.stated_sign is None and self.estimated_sign is None

    def require_sign(self) -> None:
        """Refuse particles of unclear contrast: a map of them could come out negative."""
        if self.sign_is_unclear:
            raise InputError(
                f"{self.path}: the images do not show whether protein is bright or dark; "
                "pass --contrast bright (as RELION extracts particles) or --contrast dark"
            )

    @cached_property
    def estimated_sign(self) -> int | None:
        """+1 if a sample of the stored images shows bright particles, -1 if dark, else None."""
        grid = self.grid.with_box(min(self.grid.box, 64))
        rows = self.sample_rows(max(PIXELS_FOR_CONTRAST // self.grid.box**2, 100))
        parts = [self._read_stored(rows[piece], grid) for piece in pieces(len(rows), 32)]
        return estimate_contrast_sign(np.concatenate([images[usable] for images, usable in parts]))

    @cached_property
    def contrast_sign(self) -> int:
        """What stored images are multiplied by. Where they do not show it, bright is assumed."""
        if self.stated_sign is None and self.estimated_sign == -1:
            log.warning(
                "%s: the particles are dark on a light ground, so images are inverted "
                "(--contrast bright overrides this)",
                self.path,
            )
        return self.stated_sign or self.estimated_sign or 1

    def read(self, rows: Array, grid: Grid | None = None) -> Batch:
        """The images and CTFs of these rows, on `grid` or else on `self.grid`."""
        rows = np.asarray(rows)
        images, usable = self._read_stored(rows, grid or self.grid)
        if self.contrast_sign < 0:
            np.negative(images, out=images)
        ctf = None if self.ctf is None else self.ctf[rows]
        if ctf is not None:
            usable &= ctf.is_usable()
            images[~usable] = 0
        return Batch(rows, images, usable, ctf)

    def batches(self, size: int = 256, grid: Grid | None = None) -> Iterator[Batch]:
        """Stream the particles in table order, with their poses if they have any."""
        for piece in pieces(len(self), size):
            batch = self.read(np.arange(piece.start, piece.stop), grid)
            yield replace(batch, poses=self.poses[piece] if self.has_poses else None)

    def report_unusable(self, unusable: Array, fate: str) -> None:
        """List the particles that a mask (n,) marks, and refuse a set that has nothing else."""
        rows = np.flatnonzero(unusable)
        cause = "a NaN, infinite or constant image, or a NaN or absurd CTF"
        if len(rows) == len(self):
            raise InputError(f"{self.path}: every particle has {cause}")
        if len(rows):
            listed = self.names.some(rows, most=20)
            log.warning("%s: %d with %s %s: %s", self.path, len(rows), cause, fate, listed)

    def _read_stored(self, rows: Array, grid: Grid) -> tuple[Array, Array]:
        grids, grid_index = self.grids
        source = self.names.stack_index[rows] * len(grids) + grid_index[rows]
        images, usable = (
            np.empty((len(rows), grid.box, grid.box), np.float32),
            np.empty(len(rows), bool),
        )
        for key in np.unique(source):
            chosen = source == key
            stack, own_grid = divmod(key, len(grids))
            stored = read_images(self.stacks.headers[stack], self.names.number[rows[chosen]] - 1)
            low, high = stored.min(axis=(1, 2)), stored.max(axis=(1, 2))
            usable[chosen] = (low < high) & (low > -1e15) & (high < 1e15)
            stored[~usable[chosen]] = 0
            if chosen.all():
                return np.ascontiguousarray(resample(stored, grids[own_grid], grid)), usable
            images[chosen] = resample(stored, grids[own_grid], grid)
        return images, usable
