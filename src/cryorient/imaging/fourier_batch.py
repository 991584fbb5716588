"""Images in Fourier space, in the layout that the kernels work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.device import Device
from cryorient.compute.devices import device_of
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.imaging.grid import Grid


@dataclass(frozen=True)
class FourierBatch:
    """The Fourier transforms F of n images, with their CTFs c.

    Attributes:
        transforms: float32 (n, tiles, 3, 16) on `disc`, on any device. The three planes are
            Re(c·F), Im(c·F) and c². They are all that a likelihood or a least-squares map needs,
            and mean the same whether the stack was raw, phase-flipped or premultiplied.
        rows: (n,) in the particle table. This and the arrays below are on the host.
        usable: (n,) False for an image that is left out. Its planes are zero.
        optics_group: (n,) each image's row in the optics table.
        magnifications: (n, 2, 2). Frequency k of an image is M·k of the map.
    """

    transforms: Array
    grid: Grid
    disc: FourierDisc
    rows: Array
    usable: Array
    optics_group: Array
    magnifications: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, images: Array | slice) -> Self:
        """Some of the images, by slice or by number. A slice shares the transforms."""
        on_device = images if isinstance(images, slice) else self.device.put(images)
        return replace(
            self,
            transforms=self.transforms[on_device],
            rows=self.rows[images],
            usable=self.usable[images],
            optics_group=self.optics_group[images],
            magnifications=self.magnifications[images],
        )

    @property
    def device(self) -> Device:
        return device_of(self.transforms)

    @property
    def values(self) -> Array:
        """(n, tiles, 16) complex c·F."""
        return self.transforms[:, :, REAL] + np.complex64(1j) * self.transforms[:, :, IMAGINARY]

    @property
    def weights(self) -> Array:
        """(n, tiles, 16) c², which is zero wherever nothing was recorded."""
        return self.transforms[:, :, WEIGHT]

    def on_disc(self, disc: FourierDisc) -> Self:
        """A copy of the part that lies on a smaller disc."""
        device = self.device
        tiles, counts = device.put((disc.positions_in(self.disc), disc.counted[:, None] > 0))
        transforms = self.transforms.take(tiles, axis=1)
        transforms *= counts
        return replace(self, transforms=transforms, disc=disc)

    def with_planes(self, values: Array, weights: Array) -> Self:
        """Other `values` and `weights`, which are on the host."""
        planes = np.stack([values.real, values.imag, weights], axis=2, dtype=np.float32)
        return replace(self, transforms=planes)

    def centred(self, origins_angstrom: Array) -> Self:
        """The images, which are on the host, moved by their origins (n, 2)."""
        factors = self.disc.shift_factors(-origins_angstrom / self.grid.side_angstrom)
        return self.with_planes(self.values * factors, self.weights)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Of batches that are on the host, and on one disc."""
        names = ("transforms", "rows", "usable", "optics_group", "magnifications")
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names
        }
        return replace(batches[0], **joined)

    def on(self, device: Device) -> Self:
        """The same images on a device. If they are there already, nothing is copied."""
        if device is self.device:
            return self
        return replace(self, transforms=device.put(self.device.get(self.transforms)))
