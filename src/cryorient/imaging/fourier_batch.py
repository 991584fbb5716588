"""Images in Fourier space, in the layout that the kernels work on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.devices import Device, device_of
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
        optics_group: (n,) each image's index among the data set's optics groups.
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

    def on(self, device: Device) -> Self:
        """The same images on a device. If they are there already, nothing is copied."""
        if device is self.device:
            return self
        return replace(self, transforms=device.put(self.device.get(self.transforms)))
