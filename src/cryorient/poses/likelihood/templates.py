"""Templates for the coarse search, compressed so that all in-plane angles cost little.

Around each ring, a template is a Fourier series in the angle, and turning it by ψ multiplies order
m by exp(imψ). For each m, an SVD over views finds the few radial functions that matter. Images and
templates are then both a few hundred complex coefficients. The radial functions are real, so the
opposite view, which is the mirror image, has the conjugate coefficients and costs nothing.
"""

import math
from dataclasses import dataclass

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.lanes import WIDTH
from cryorient.compute.threads import parallel_map, pieces
from cryorient.geometry import rotations_from_views
from cryorient.imaging.disc import FourierDisc
from cryorient.poses.likelihood.plan import GridPlan, angles_for, ring_harmonics

ENERGY_KEPT = 0.98
RINGS_PER_SHELL = 2
VIEWS_PER_TASK = 64


@dataclass(frozen=True)
class Templates:
    """Compressed slices for views that come in blocks of 16.

    Coefficients are ordered by m: first the even orders, then the odd.

    Attributes:
        coefficients: (blocks, coefficients, real or imaginary, 16).
        orders: (m,) each angular order that has coefficients, in their order.
        starts: (m + 1,) where each order's coefficients start.
        even_basis, odd_basis: (samples, 2·coefficients) take Re(c·F/σ²) and Im(c·F/σ²) to an
            image's coefficients of even and of odd order, as pairs (real, imaginary).
        ring_of_sample: (samples, rings) spreads samples over the rings.
        ring_power: (rings, views) the mean of |V|² around each ring.
    """

    coefficients: Array
    orders: Array
    starts: Array
    even_basis: Array
    odd_basis: Array
    ring_of_sample: Array
    ring_power: Array


def compress_templates(
    transform: Array, views: Array, plan: GridPlan, disc: FourierDisc
) -> Templates:
    """Templates of unit vectors (16·blocks, 3), for the disc's tiles within the plan's radius."""
    tiles = disc.tiles_within(plan.radius)
    x, y = disc.flat[:, : tiles * WIDTH]
    counts = disc.counted[:tiles].ravel() > 0
    sample_radii = np.hypot(x, y) * counts
    radii = np.arange(math.ceil(sample_radii.max() * RINGS_PER_SHELL) + 1) / RINGS_PER_SHELL
    ring_of_sample = np.maximum(1 - np.abs(sample_radii[:, None] - radii) * RINGS_PER_SHELL, 0)
    ring_of_sample = (ring_of_sample * (sample_radii > 0)[:, None]).astype(np.float32)
    shells = np.arange(len(plan.taper))
    taper = np.interp(radii, shells, plan.taper).astype(np.float32)
    importance = np.sqrt(np.interp(radii, shells, plan.precision) * ring_of_sample.sum(axis=0))

    rotations, angles = rotations_from_views(views), angles_for(radii[-1])

    def tapered(piece: slice) -> Array:
        series = ring_harmonics(transform, rotations[piece], radii, angles)
        return series[:, :, : plan.orders] * taper[:, None]

    harmonics = np.concatenate(parallel_map(tapered, pieces(len(views), VIEWS_PER_TASK)))
    copies = np.where(np.arange(harmonics.shape[2]), 2, 1)  # order −m repeats order m
    ring_power = (np.abs(harmonics) ** 2 @ copies.astype(np.float32)).T

    # For each order: real and imaginary parts stacked, (orders, 2·views, rings).
    stacked = np.concatenate([harmonics.real, harmonics.imag]).transpose(2, 0, 1).copy()
    weighted = stacked * importance
    energies, directions = np.linalg.eigh(weighted.transpose(0, 2, 1) @ weighted)
    kept = _strongest(energies * copies[:, None])
    orders = np.array(sorted(np.flatnonzero(kept.any(axis=1)), key=lambda m: m % 2))
    coefficients, bases = [], []
    for m in orders:
        on_views = weighted[m] @ directions[m][:, kept[m]] / np.sqrt(energies[m, kept[m]])
        radial = ring_of_sample @ (stacked[m].T @ on_views)
        angular = 2 * copies[m] * np.exp(1j * m * np.arctan2(y, x))
        coefficients.append(on_views)
        bases.append((radial * angular[:, None]).astype(np.complex64).view(np.float32))
    starts = np.cumsum([0, *kept[orders].sum(axis=1)])
    basis, first_odd = np.hstack(bases), 2 * starts[np.count_nonzero(orders % 2 == 0)]
    blocked = np.hstack(coefficients).reshape(2, -1, WIDTH, starts[-1]).transpose(1, 3, 0, 2)
    return Templates(
        np.ascontiguousarray(blocked, np.float32),
        orders,
        starts,
        basis[:, :first_odd].copy(),
        basis[:, first_odd:].copy(),
        ring_of_sample,
        np.ascontiguousarray(ring_power),
    )


def _strongest(energies: Array) -> Array:
    """Which components (orders, rings) to keep. The strongest is mostly the same in every view."""
    ranked = np.sort(np.maximum(energies, 0).ravel())[::-1]
    cumulative = np.cumsum(ranked[1:])
    weakest = ranked[1 + np.searchsorted(cumulative, ENERGY_KEPT * cumulative[-1])]
    return energies >= max(weakest, 1e-9 * ranked[0])
