"""Where alignment and reconstruction get their images: from the stacks, or from memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.cluster import has_cluster
from cryorient.compute.device import CPU, Device
from cryorient.compute.lanes import WIDTH
from cryorient.compute.memory import available_bytes
from cryorient.imaging import Grid
from cryorient.imaging.disc import FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.particles.fourier import FourierReader
from cryorient.particles.particles import Particles

# Reading again costs far less than aligning, so a cache is not worth much of a shared machine.
CACHE_FRACTION_OF_MEMORY, LARGEST_CACHE_BYTES = 0.25, 2e9


class ImageSource(Protocol):
    """Images in Fourier space, by row. Several threads may read at once."""

    @property
    def grid(self) -> Grid: ...

    @property
    def disc(self) -> FourierDisc: ...

    def within(self, radius: float) -> "ImageSource":
        """The same images, out to a radius in Fourier pixels."""

    def weighted(self, weighting: Callable[[FourierBatch], None]) -> "ImageSource":
        """The same images, weighted in place by this instead of any earlier function."""

    def read(self, rows: Array, device: Device = CPU) -> FourierBatch:
        """A batch that the caller may change."""


@dataclass(frozen=True, eq=False)
class ParticleSource:
    """A data set's images, read from its stacks. Make one with `of`.

    Attributes:
        weighting: is applied, in place, to every batch.
    """

    reader: FourierReader
    radius: float
    weighting: Callable[[FourierBatch], None] | None = None
    _cache: "_Cache | None" = field(default=None, repr=False)

    @classmethod
    def of(
        cls, particles: Particles, grid: Grid | None = None, radius: float = math.inf
    ) -> "ParticleSource":
        return cls(FourierReader(particles, grid, radius), radius)

    @property
    def particles(self) -> Particles:
        return self.reader.particles

    @property
    def grid(self) -> Grid:
        return self.reader.grid

    @cached_property
    def disc(self) -> FourierDisc:
        return FourierDisc.of(self.grid.box, self.radius) if self._cache else self.reader.disc

    @property
    def recorded(self) -> Array:
        """(shells,) which shells, within the radius, hold data in any optics group."""
        return self.reader.recorded.max(axis=0) & (self.disc.shell_sums(self.disc.counted) > 0)

    @property
    def recorded_radius(self) -> float:
        """Where the data end, in Fourier pixels."""
        return min(self.recorded.nonzero()[0].max(initial=0) + 0.5, self.radius, self.grid.box / 2)

    def within(self, radius: float) -> "ParticleSource":
        if radius >= min(self.radius, self.grid.box / 2):
            return self
        if self._cache:
            return replace(self, radius=radius)
        return replace(self.of(self.particles, self.grid, radius), weighting=self.weighting)

    def weighted(self, weighting: Callable[[FourierBatch], None]) -> "ParticleSource":
        return replace(self, weighting=weighting)

    def cached(self, count: int | None = None) -> "ParticleSource":
        """Keep the transforms of the first so many images that are read, or of all that fit."""
        if self._cache or has_cluster():
            return self
        return replace(self, _cache=_Cache(self.reader, count or len(self.particles)))

    def read(self, rows: Array, device: Device = CPU, out: Array | None = None) -> FourierBatch:
        """`out` (n, tiles, 3, 16) receives the transforms."""
        if self._cache:
            batch = self.reader.batch(rows, self._cache.read(rows)).on(device)
            if self.disc is not batch.disc:
                batch = batch.on_disc(self.disc)
            if out is not None:
                out[:] = batch.transforms
                batch = replace(batch, transforms=out)
        else:
            batch = self.reader.read(rows, device, out)
        if self.weighting:
            self.weighting(batch)
        return batch


class _Cache:
    """Transforms in memory. Pages that no image has reached take none."""

    def __init__(self, reader: FourierReader, count: int) -> None:
        shape = (len(reader.disc), 3, WIDTH)
        budget = min(CACHE_FRACTION_OF_MEMORY * available_bytes(), LARGEST_CACHE_BYTES)
        capacity = min(count, int(budget / (4 * math.prod(shape))))
        self._reader, self._transforms = reader, np.empty((max(capacity, 1), *shape), np.float32)
        self._free = list(range(capacity))[::-1]
        self._slot = np.full(len(reader.particles), -1)

    def read(self, rows: Array) -> Array:
        slots = self._slot[rows]
        transforms = self._transforms[slots]
        if len(missing := np.flatnonzero(slots < 0)):
            transforms[missing] = self._reader.read(rows[missing]).transforms
            for index in missing:
                self._keep(rows[index], transforms[index])
        return transforms

    def _keep(self, row: int, transform: Array) -> None:
        try:
            slot = self._free.pop()  # atomic, so threads need no lock
        except IndexError:
            return
        self._transforms[slot] = transform
        self._slot[row] = slot


@dataclass(frozen=True)
class HeldSource:
    """Images in memory that are weighted already. Row i is image i of the batch."""

    batch: FourierBatch
    disc: FourierDisc

    @classmethod
    def of(cls, batch: FourierBatch) -> "HeldSource":
        return cls(replace(batch, rows=np.arange(len(batch))), batch.disc)

    def __len__(self) -> int:
        return len(self.batch)

    @property
    def grid(self) -> Grid:
        return self.batch.grid

    def within(self, radius: float) -> "HeldSource":
        if radius > self.disc.radii[self.disc.counted > 0].max():
            return self
        return HeldSource(self.batch, FourierDisc.of(self.grid.box, radius))

    def weighted(self, weighting: Callable[[FourierBatch], None]) -> "HeldSource":
        return self

    def read(self, rows: Array, device: Device = CPU) -> FourierBatch:
        batch = self.batch[rows]
        return (batch if self.disc is batch.disc else batch.on_disc(self.disc)).on(device)
