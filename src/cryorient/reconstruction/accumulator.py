"""Insert image transforms into a 3D Fourier grid that is oversampled twice.

Inserting image by image would miss the cache at nearly every sample. So the tiles of a whole batch
are sorted by the block of the grid that they fall in, and inserted block by block. Each thread
owns a layer of blocks, so all share one grid and the sums do not depend on their number.
A GPU needs no sorting: it adds atomically, so the last digits of its sums vary from run to run.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.devices import CPU, Device
from cryorient.compute.lanes import (
    WIDTH,
    floor,
    inline,
    kernel,
    load,
    prefetch,
    rotate_phase,
    scatter_add,
    spread,
    tasks,
)
from cryorient.compute.threads import parallel_map, pieces, thread_count
from cryorient.imaging import Grid
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.maps.projection import PADDING

CHANNELS = 4  # real, imaginary, weight, and one unused so that a pair of voxels is one vector
MARGIN = 7  # voxels that a tile reaches from its centre, with magnification and interpolation
BLOCK = 16  # at least 2·MARGIN, so that layers of blocks two apart never touch
LOOK_AHEAD = 8


class Insertion(NamedTuple):
    """The arguments of `FourierSums.insert`, in float32, with planes onto the padded grid."""

    spectra: Array
    frequencies: Array
    planes: Array
    origins: Array
    weights: Array


class FourierSums:
    """Σ w·c·F and Σ w·c² over the images inserted so far.

    `voxels[z, y, x]` holds frequency (x − MARGIN, y − centre, z − centre) of the padded transform.
    A tile whose centre has x < 0 goes in whole as its Friedel mate, so a little lands at x ≤ 0.
    """

    def __init__(self, grid: Grid, device: Device = CPU) -> None:
        self.grid, self._device = grid, device
        self.voxels = device.xp.zeros(self.shape(grid.box), np.float32)
        self.centre = len(self.voxels) // 2

    @staticmethod
    def shape(box: int) -> tuple[int, int, int, int]:
        reach = box + 2 * MARGIN
        return (2 * reach + 1, 2 * reach + 1, MARGIN + reach + 1, CHANNELS)

    @classmethod
    def bytes_needed(cls, box: int) -> int:
        return 4 * math.prod(cls.shape(box))

    def insert(
        self, spectra: Array, disc: FourierDisc, planes: Array, origins: Array, weights: Array
    ) -> None:
        """Add n images. On a GPU, several threads may do so at once.

        Args:
            spectra: from `FourierReader`, on `disc`.
            planes: (n, 3, 2) matrices that take an image's frequencies to the map's.
            origins: (n, 2), as fractions of the box.
            weights: (n,). Images of weight zero cost nothing.
        """
        planes = np.ascontiguousarray(PADDING * planes, np.float32)
        origins, weights = (np.ascontiguousarray(a, np.float32) for a in (origins, weights))
        centres = disc.frequencies.mean(axis=2)
        images = np.flatnonzero(weights)
        batch = Insertion(spectra, disc.frequencies, planes, origins, weights)
        if self._device is not CPU:
            count = len(images) * len(disc)
            arguments = (self.voxels, batch, images, centres, self.grid.box)
            self._device.run(_insert_unsorted, count, *arguments)
            return
        blocks = -(-len(self.voxels) // BLOCK)
        parts = [images[piece] for piece in pieces(len(images), len(images) // thread_count() + 1)]
        sort = partial(_sort_tiles, planes, centres, self.centre, self.grid.box, blocks)
        sorted_parts = parallel_map(sort, parts)
        if not sorted_parts:
            return
        tiles = np.concatenate([tiles for tiles, _ in sorted_parts])
        offsets = np.cumsum([0] + [len(tiles) for tiles, _ in sorted_parts[:-1]])
        starts = np.array([starts for _, starts in sorted_parts]) + offsets[:, None]
        insert_layer = partial(_insert_layer, self.voxels, batch, tiles, starts, blocks)
        fullest_first = sorted(range(blocks), key=lambda z: abs((z + 0.5) * BLOCK - self.centre))
        for parity in (0, 1):
            parallel_map(insert_layer, [z for z in fullest_first if z % 2 == parity])

    def to_host(self) -> "FourierSums":
        """Leave the GPU, as all but `insert` needs."""
        self.voxels, self._device = self._device.get(self.voxels), CPU
        return self

    def fold(self) -> None:
        """After the last insertion, add what lies at x ≤ 0 to its Friedel mate. Call it once."""
        mates = self.voxels[::-1, ::-1, MARGIN::-1] * np.array([1, -1, 1, 0], np.float32)
        self.voxels[:, :, MARGIN : 2 * MARGIN + 1] += mates


@inline
def _tile_centre(
    planes: Array, centres: Array, image: int, tile: int, box: int
) -> tuple[float, float, float, bool]:
    """Its x, y and z, and whether it is still in the transform after magnification."""
    u, v = centres[tile, 0], centres[tile, 1]
    x = planes[image, 0, 0] * u + planes[image, 0, 1] * v
    y = planes[image, 1, 0] * u + planes[image, 1, 1] * v
    z = planes[image, 2, 0] * u + planes[image, 2, 1] * v
    return x, y, z, x * x + y * y + z * z < (box + MARGIN) ** 2


@kernel
def _sort_tiles(
    planes: Array, centres: Array, centre: int, box: int, blocks: int, images: Array
) -> tuple[Array, Array]:
    """Counting sort: (image, tile) pairs in order of block, and where each block starts.

    The tile number is inverted bitwise where the tile goes in as its Friedel mate.
    """
    outside = blocks**3
    keys = np.empty((len(images), len(centres)), np.int32)
    for n, image in enumerate(images):
        for tile in range(len(centres)):
            x, y, z, inside = _tile_centre(planes, centres, image, tile, box)
            sign = -1 if x < 0 else 1
            row = int(centre + sign * z) // BLOCK * blocks + int(centre + sign * y) // BLOCK
            block = row * blocks + int(sign * x) // BLOCK
            keys[n, tile] = 2 * (block if inside else outside) + (x < 0)
    starts = np.zeros(outside + 3, np.int64)
    for key in keys.ravel():
        starts[key // 2 + 2] += 1
    starts = np.cumsum(starts)
    tiles = np.empty((keys.size, 2), np.int32)
    for n, image in enumerate(images):
        for tile in range(len(centres)):
            block, flipped = divmod(keys[n, tile], 2)
            place = starts[block + 1]
            tiles[place, 0], tiles[place, 1] = image, ~tile if flipped else tile
            starts[block + 1] += 1
    return tiles, starts


@kernel
def _insert_layer(
    grid: Array, batch: Insertion, tiles: Array, starts: Array, blocks: int, layer: int
) -> None:
    for block in range(layer * blocks**2, (layer + 1) * blocks**2):
        for part in range(len(starts)):
            for entry in range(starts[part, block], starts[part, block + 1]):
                coming = min(entry + LOOK_AHEAD, len(tiles) - 1)
                image, tile = tiles[coming, 0], max(tiles[coming, 1], ~tiles[coming, 1])
                for plane in range(3):
                    prefetch(batch.spectra, (image, tile, plane))
                prefetch(batch.spectra, (image, tile, WEIGHT, WIDTH - 1))
                image, tile = tiles[entry, 0], tiles[entry, 1]
                _insert_tile(grid, batch, image, max(tile, ~tile), tile < 0)


@kernel
def _insert_unsorted(
    count: int, grid: Array, batch: Insertion, images: Array, centres: Array, box: int
) -> None:
    for task in tasks(count):
        image, tile = images[task // len(centres)], task % len(centres)
        x, _, _, inside = _tile_centre(batch.planes, centres, image, tile, box)
        if inside:
            _insert_tile(grid, batch, image, tile, x < 0)


@inline
def _insert_tile(grid: Array, batch: Insertion, image: int, tile: int, as_mate: bool) -> None:
    spectra, frequencies, planes, origins, weights = batch
    centre, sign, weight = len(grid) // 2, spread(-1 if as_mate else 1), weights[image]
    kx, ky = load(frequencies, (tile, 0)) * sign, load(frequencies, (tile, 1)) * sign
    real, imaginary = rotate_phase(
        load(spectra, (image, tile, REAL)) * weight,
        load(spectra, (image, tile, IMAGINARY)) * (sign * weight),
        kx * -origins[image, 0] - ky * origins[image, 1],
    )
    power = load(spectra, (image, tile, WEIGHT)) * weight
    x = kx * planes[image, 0, 0] + ky * planes[image, 0, 1]
    y = kx * planes[image, 1, 0] + ky * planes[image, 1, 1]
    z = kx * planes[image, 2, 0] + ky * planes[image, 2, 1]
    cell = (floor(z) + centre, floor(y) + centre, floor(x) + MARGIN)
    fx, fy, fz, one, zero = x - floor(x), y - floor(y), z - floor(z), spread(1), spread(0)
    gx, gy, gz = one - fx, one - fy, one - fz
    left = (real * gx, imaginary * gx, power * gx, zero)
    right = (real * fx, imaginary * fx, power * fx, zero)
    scatter_add(grid, cell, left + right, (gz * gy, gz * fy, fz * gy, fz * fy))
