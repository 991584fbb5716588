"""From refined classes to those that are shown: centred, upright, ranked, with a resolution."""

import numpy as np
from scipy import ndimage

from cryorient.arrays import Array
from cryorient.classes.averages import MASK_EDGE, masked_transforms
from cryorient.classes.kmeans import Assignment
from cryorient.classes.references import Fits, References
from cryorient.diffusion.vector import plane_transforms
from cryorient.imaging import Grid
from cryorient.imaging.disc import FourierDisc
from cryorient.maps.fsc import SHELLS_PAST_ALIGNMENT, FscCurve

CONTOUR = 0.15  # of a reference's peak; what is fainter is taken for solvent
# One ring of a masked image has too few independent samples for a threshold of 0.143.
SHELLS_POOLED = 3


def upright(fits: Fits, references: References, radius: float) -> Fits:
    """Fits onto classes that have their centre of mass in the middle, and their long axis along y.

    Nothing is mirrored any more: the labels are `fits.classes`. `radius` is that of the mask.
    """
    centres, axes = _frames(references, radius)
    label, mirror = fits.assignment.label, fits.assignment.mirror
    to_reference = plane_transforms(mirror, fits.assignment.angle_radians)
    origins = fits.origins - np.einsum("nji,nj->ni", to_reference, centres[label])
    # The second row of a rotation is enough to fix it, and x is free to change its sign.
    sin, cos = np.einsum("ni,nij->jn", axes[label], to_reference)
    rotated = Assignment(fits.classes, np.zeros_like(mirror), np.arctan2(sin, cos))
    return Fits(rotated, origins, fits.scales)


def _frames(references: References, radius: float) -> tuple[Array, Array]:
    """Centres of mass (references, 2), and unit long axes that point to the narrower end."""
    basis = references.prior.basis
    taper = np.exp(-((1.5 * basis.disc.radii / basis.disc.radii.max()) ** 2))
    images = basis.images(references.coefficients, taper)
    box, images = images.shape[1], images.reshape(len(images), -1)
    xy = (np.indices((box, box))[::-1].reshape(2, -1).T - box // 2) / box
    distance = np.hypot(*xy.T)
    images -= images[:, np.abs(distance - radius) < 1 / box].mean(axis=1, keepdims=True)
    images *= distance < radius
    mass = np.maximum(images - CONTOUR * images.max(axis=1, keepdims=True), 1e-20)
    mass /= mass.sum(axis=1, keepdims=True)
    centres = mass @ xy
    offsets = xy - centres[:, None]
    axes = np.linalg.eigh((offsets * mass[..., None]).swapaxes(1, 2) @ offsets)[1][:, :, 1]
    skew = (mass * np.einsum("kpi,ki->kp", offsets, axes) ** 3).sum(axis=1)
    return centres, axes * np.where(skew < 0, -1, 1)[:, None]


def ranking(label: Array, quality: Array) -> Array:
    """The classes that have members, best first.

    They rank by the least fraction of particles that their members' qualities (n,) allow, at two
    standard errors (Wilson 1927). So a small class needs more.
    """
    classes, index, sizes = np.unique(label, return_inverse=True, return_counts=True)
    count = np.bincount(index, quality)
    least = (count + 2 - 2 * np.sqrt(count * (1 - count / sizes) + 1)) / (sizes + 4)
    return classes[np.argsort(-least, kind="stable")]


def resolutions_angstrom(
    within: Array, beyond: Array, band: float, radius: float, grid: Grid
) -> Array:
    """(classes,) where the Fourier ring correlation of each class's halves falls to 0.143.

    Args:
        within, beyond: half sums (classes, 2, ·, ·) over the whole box. The first are independent
            within the band of the alignment, and the second, on `grid`, beyond it.
        radius: of the particle, as a fraction of the box.
    """
    inner, outer = (_correlations(halves, radius) for halves in (within, beyond))
    # The shells between the two are trusted no more than either side of them.
    curves, last = outer.copy(), min(int(band) - 1, outer.shape[1] - 1)
    first = min(last + 1 + SHELLS_PAST_ALIGNMENT, outer.shape[1] - 1)
    curves[:, last : first + 1] = np.minimum(inner[:, last], outer[:, first])[:, None]
    curves[:, : last + 1] = inner[:, : last + 1]
    return np.array([FscCurve(curve, grid).resolution_angstrom(0.143) for curve in curves])


def _correlations(halves: Array, radius: float) -> Array:
    """(classes, shells). The mask ends softly inside the radius, since an edge would correlate."""
    disc = FourierDisc.of(halves.shape[-1])
    first, second = masked_transforms(disc, halves, radius - 0.7 * MASK_EDGE).swapaxes(0, 1)
    pairs = ((first, second), (first, first), (second, second))
    sums = np.array([disc.shell_sums((a * b.conj()).real) for a, b in pairs], float)
    curves = sums[0] / np.sqrt(np.maximum(sums[1] * sums[2], 1e-300))
    curves[:, 0] = curves[:, 1]
    return ndimage.uniform_filter1d(curves, SHELLS_POOLED, axis=1, mode="nearest")
