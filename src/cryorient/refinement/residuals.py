"""What a consensus map leaves unexplained in images, and how well other maps explain that.

An image's scale factor, blur and pose are never known exactly, and their errors leave residuals as
a change of structure does. They are small, so they enter linearly, and are integrated out.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from cryorient.alignment.image_model import ImageModel
from cryorient.arrays import Array
from cryorient.compute.lanes import WIDTH, inline, kernel, load, spread, store, total
from cryorient.compute.threads import joined, parallel_map, pieces
from cryorient.geometry import PointGroup, Poses
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.maps.projection import interpolate
from cryorient.particles.sources import ImageSource

# The scale factor, a B-factor, three rotations and two shifts. A wrong defocus mostly looks like
# the first two.
NUISANCES = 7
POSE = slice(2, NUISANCES)
POSES_PER_TASK, TILES_PER_TASK = 512, 4096
BLUR_SD = 0.3  # of the signal at the edge of the band
POSE_PRECISION = 10.0  # per radian²: nearly flat, as a fitted pose has absorbed all that it can
SCALE_RANGE = (0.1, 3.0)  # of its mean


class Scores(NamedTuple):
    """With m maps added at amplitudes z, an image's log-likelihood gains b·z − ½·z·H·z.

    Attributes:
        matches: (n, mates, m) b.
        norms: (n, mates, m, m) H.
    """

    matches: Array
    norms: Array

    def of(self, images: Array | slice) -> "Scores":
        return Scores(self.matches[images], self.norms[images])

    def along(self, axes: Array) -> "Scores":
        """For the maps that are the combinations (m, other m) of these."""
        return Scores(self.matches @ axes, axes.T @ self.norms @ axes)

    def with_noise(self, factors: Array) -> "Scores":
        """Where the noise along each map has (m,) times the variance that was expected."""
        return Scores(self.matches / factors, self.norms / np.sqrt(np.outer(factors, factors)))


@dataclass(frozen=True)
class Residuals:
    """Images in known poses, less the consensus and the likeliest effect of their nuisances.

    Attributes:
        batch: weighted and centred, on the host.
        radius: of the batch, in Fourier pixels.
        consensus: its padded transform.
        group: that of the consensus.
        scales: (n,) each image's scale factor.
        covariances: (n, NUISANCES, NUISANCES) of the nuisances' posteriors.
        pose_steps: (n,) the square of the step to the best pose, over what noise alone would give.
    """

    batch: FourierBatch
    radius: float
    rotations: Array
    consensus: Array
    group: PointGroup
    scales: Array
    covariances: Array
    pose_steps: Array

    @classmethod
    def of(
        cls, images: ImageSource, rows: Array, poses: Poses, model: ImageModel, radius: float
    ) -> Self:
        """From the model's first reference. `poses` are for these rows, which it holds."""
        images = images.within(radius).weighted(model.noise.weigh)
        consensus, (scale, scale_sd) = model.references[0], model.scale
        precisions = np.full(NUISANCES, POSE_PRECISION * scale**-2)
        precisions[:2] = scale_sd**-2, (BLUR_SD * scale) ** -2
        disc = images.disc
        transforms = np.empty((len(rows), len(disc), 3, WIDTH), np.float32)

        def subtract(piece: slice) -> tuple[FourierBatch, tuple[Array, Array, Array]]:
            distinct, copies = np.unique(rows[piece], return_inverse=True)  # of a row in two poses
            batch = images.read(distinct)[copies].centred(poses.origins_angstrom[piece])
            floats = _float32(poses.rotations[piece], batch.magnifications)
            basis = _nuisance_images(consensus.transform, disc.frequencies, _blur(disc), *floats)
            flat = basis.reshape(len(batch), NUISANCES, -1)
            weighted = (basis * (2 * batch.weights[:, None, :, None])).reshape(flat.shape)
            norms = (flat @ weighted.swapaxes(1, 2)).astype(float)
            matches = 2 * flat @ batch.transforms[:, :, :2].reshape(len(batch), -1, 1)
            covariances = np.linalg.inv(norms + np.diag(precisions))
            steps = (covariances @ (matches - scale * norms[..., :1]))[..., 0]
            pose_steps = (steps**2 / covariances.diagonal(0, 1, 2))[:, POSE].mean(axis=1)
            steps[:, 0] += scale
            fitted = steps[:, None].astype(np.float32) @ weighted / 2
            batch.transforms[:, :, :2] -= fitted.reshape(basis[:, 0].shape)
            transforms[piece] = batch.transforms
            without_planes = replace(batch, transforms=transforms[:0])
            return without_planes, (steps[:, 0], covariances.astype(np.float32), pose_steps)

        tasks = pieces(len(rows), TILES_PER_TASK // len(disc))
        batches, fits = zip(*parallel_map(subtract, tasks), strict=True)
        scales, covariances, pose_steps = joined(fits)
        return cls(
            replace(FourierBatch.concatenate(batches), transforms=transforms),
            radius,
            poses.rotations,
            consensus.transform,
            consensus.group,
            scales.clip(*np.multiply(SCALE_RANGE, scale)),
            covariances,
            pose_steps,
        )

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, images: Array | slice) -> Self:
        names = ("batch", "rotations", "scales", "covariances", "pose_steps")
        return replace(self, **{name: getattr(self, name)[images] for name in names})

    @property
    def mates(self) -> Array:
        """(n, mates, 3, 3) the rotations that the consensus cannot tell from each image's own."""
        return self.group.operators @ self.rotations[:, None]

    def scores(self, transforms: Array, rotations: Array) -> Scores:
        """Of maps, given as stacked padded transforms, in rotations (n, mates, 3, 3)."""
        frequencies, blur = self.batch.disc.frequencies, _blur(self.batch.disc)

        def score(piece: slice) -> tuple[Array, Array]:
            own = self[piece]
            planes = rotations[piece, ..., :2] @ own.batch.magnifications[:, None]
            floats = _float32(own.rotations, own.batch.magnifications, planes)
            arguments = (transforms, self.consensus, own.batch.transforms, frequencies, blur)
            matches, norms, shared = _products(*arguments, *floats)
            norms -= shared @ own.covariances[:, None] @ shared.swapaxes(2, 3)
            scales = own.scales[:, None, None]
            return scales * matches, scales[..., None] ** 2 * norms

        tasks = pieces(len(self), POSES_PER_TASK // rotations.shape[1])
        return Scores(*joined(parallel_map(score, tasks)))


def _float32(*arrays: Array) -> list[Array]:
    return [np.ascontiguousarray(array, np.float32) for array in arrays]


def _blur(disc: FourierDisc) -> Array:
    """(tiles, 16) k², less that of most of the signal, so a B-factor leaves the scale alone."""
    return (disc.radii / disc.radii.max()) ** 2 - np.float32(0.1)


@kernel
def _nuisance_images(
    consensus: Array, frequencies: Array, blur: Array, rotations: Array, magnifications: Array
) -> Array:
    """(n, NUISANCES, tiles, 2, 16) the derivatives of each projection. The first is itself."""
    out = np.empty((len(rotations), NUISANCES, len(frequencies), 2, WIDTH), np.float32)
    for n in range(len(rotations)):
        _differentiate(consensus, frequencies, blur, rotations[n], magnifications[n], out[n])
    return out


@kernel
def _differentiate(
    transform: Array, frequencies: Array, blur: Array, r: Array, m: Array, out: Array
) -> None:
    for tile in range(len(frequencies)):
        u, v = load(frequencies, (tile, 0)), load(frequencies, (tile, 1))
        kx, ky = u * m[0, 0] + v * m[0, 1], u * m[1, 0] + v * m[1, 1]
        x, y = kx * r[0, 0] + ky * r[0, 1], kx * r[1, 0] + ky * r[1, 1]
        value, dx, dy, dz = interpolate(transform, x, y, kx * r[2, 0] + ky * r[2, 1])
        moved = (-value[1], value[0])
        for part in range(2):
            along_x = dx[part] * r[0, 0] + dy[part] * r[1, 0] + dz[part] * r[2, 0]
            along_y = dx[part] * r[0, 1] + dy[part] * r[1, 1] + dz[part] * r[2, 1]
            normal = dx[part] * r[0, 2] + dy[part] * r[1, 2] + dz[part] * r[2, 2]
            store(out, (0, tile, part), value[part])
            store(out, (1, tile, part), value[part] * load(blur, (tile,)))
            store(out, (2, tile, part), ky * normal)
            store(out, (3, tile, part), -kx * normal)
            store(out, (4, tile, part), kx * along_y - ky * along_x)
            store(out, (5, tile, part), u * moved[part])
            store(out, (6, tile, part), v * moved[part])


@kernel
def _products(
    maps: Array,
    consensus: Array,
    images: Array,
    frequencies: Array,
    blur: Array,
    rotations: Array,
    magnifications: Array,
    planes: Array,
) -> tuple[Array, Array, Array]:
    """For planes (n, mates, 3, 2): b and H of the maps, and H between them and the nuisances."""
    shape, image_shape = (*planes.shape[:2], len(maps)), (len(frequencies), 2, WIDTH)
    matches, norms = np.empty(shape), np.empty((*shape, len(maps)))
    shared = np.empty((*shape, NUISANCES))
    nuisances = np.empty((NUISANCES, *image_shape), np.float32)
    slices = np.empty((len(maps), *image_shape), np.float32)
    weighted = np.empty(image_shape, np.float32)
    for n in range(len(planes)):
        _differentiate(consensus, frequencies, blur, rotations[n], magnifications[n], nuisances)
        for mate, index in np.ndindex(shape[1:]):
            p, transform = planes[n, mate], maps[index]
            for tile in range(len(frequencies)):
                u, v = load(frequencies, (tile, 0)), load(frequencies, (tile, 1))
                x, y = u * p[0, 0] + v * p[0, 1], u * p[1, 0] + v * p[1, 1]
                value = interpolate(transform, x, y, u * p[2, 0] + v * p[2, 1])[0]
                for part in range(2):
                    store(slices, (index, tile, part), value[part])
                    store(weighted, (tile, part), value[part] * load(images, (n, tile, WEIGHT)))
            matches[n, mate, index] = _product(slices[index], images[n])
            for other in range(index + 1):
                norm = _product(weighted, slices[other])
                norms[n, mate, index, other] = norms[n, mate, other, index] = norm
            for other in range(NUISANCES):
                shared[n, mate, index, other] = _product(weighted, nuisances[other])
    return matches, norms, shared


@inline
def _product(first: Array, second: Array) -> float:
    """2·Σ Re(first·conj second), of two transforms (tiles, planes, 16)."""
    real = imaginary = spread(0)
    for tile in range(len(first)):
        real += load(first, (tile, REAL)) * load(second, (tile, REAL))
        imaginary += load(first, (tile, IMAGINARY)) * load(second, (tile, IMAGINARY))
    return 2 * total(real + imaginary)
