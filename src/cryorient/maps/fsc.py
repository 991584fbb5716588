"""Compare two maps: Pearson's correlation, and the Fourier shell correlation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.compute.lanes import kernel
from cryorient.compute.threads import thread_count
from cryorient.imaging import Grid
from cryorient.maps.volume import Map

THRESHOLDS = {"0143": 0.143, "05": 0.5}


@dataclass(frozen=True)
class FscCurve:
    """The correlation in shells 0 to box // 2. Shell n stands for a resolution of side / n."""

    values: Array
    grid: Grid

    @property
    def frequencies(self) -> Array:
        """Of each shell, in 1/Å."""
        return np.arange(len(self.values)) / self.grid.side_angstrom

    def crossing(self, threshold: float, shells_below: int = 2) -> float | None:
        """Where the curve falls below the threshold to stay there for `shells_below` shells.

        The result is in shells, interpolated linearly, or None if that never happens. Shell 0
        holds only the mean, and counts as 1.
        """
        values = np.concatenate([[1.0], self.values[1:]])
        for n in range(1, len(values)):
            if (values[n : n + shells_below] < threshold).all():
                return float(n - 1 + (values[n - 1] - threshold) / (values[n - 1] - values[n]))
        return None

    def resolution_angstrom(self, threshold: float, shells_below: int = 2) -> float:
        """The resolution at the crossing, or Nyquist's where there is none."""
        shell = self.crossing(threshold, shells_below)
        return self.grid.side_angstrom / shell if shell else 2 * self.grid.pixel_size_angstrom


@dataclass(frozen=True)
class MapComparison:
    """How alike two maps are.

    Attributes:
        correlation: Pearson's, over the whole box.
        fsc: in shells of rounded radius, as RELION has them.
        floored_fsc: in shells n ≤ r < n + 1, as cesped has them.
    """

    correlation: float
    fsc: FscCurve
    floored_fsc: FscCurve

    def summary(self) -> dict[str, Any]:
        """The correlation and resolutions, ready for JSON."""
        figures: dict[str, Any] = {"correlation": self.correlation}
        for name, threshold in THRESHOLDS.items():
            figures[f"resolution_{name}_angstrom"] = self.fsc.resolution_angstrom(threshold)
            figures[f"limited_by_nyquist_{name}"] = self.fsc.crossing(threshold) is None
        return figures

    def to_dict(self) -> dict[str, Any]:
        """The summary and the curve."""
        curve = {"frequency_per_angstrom": self.fsc.frequencies, "fsc": self.fsc.values}
        return self.summary() | {name: values.tolist() for name, values in curve.items()}


def compare_maps(first: Map, second: Map, mask: Map | None = None) -> MapComparison:
    """Compare maps on one grid. A mask multiplies both, and the FSC is not corrected for it."""
    grid = first.grid
    sums = _masked_sums(first, second, mask)
    rounded, floored = (_in_shells(sums, grid.box, halves_before) for halves_before in (1, 0))
    # By Parseval's theorem, Pearson's r is the correlation over all frequencies but zero.
    pearson = float(_normalise(sums[:, 1:].sum(axis=1)))
    curves = (FscCurve(_normalise(part), grid) for part in (rounded, floored))
    return MapComparison(pearson, *curves)


def shell_products(first: Map, second: Map, mask: Map) -> Array:
    """(3, shells) the cross power of two masked maps in rounded shells, and the power of each."""
    return _in_shells(_masked_sums(first, second, mask), first.grid.box, 1)


def _masked_sums(first: Map, second: Map, mask: Map | None) -> Array:
    """Over half shells, from which either kind of shell is made."""
    densities = (m.density if mask is None else m.density * mask.density for m in (first, second))
    return _half_shell_sums(*(fft.rfftn(d, workers=thread_count()) for d in densities))


def _in_shells(sums: Array, box: int, halves_before: int) -> Array:
    shells = box // 2 + 1
    padded = np.pad(sums, ((0, 0), (halves_before, 0)))
    return padded[:, : 2 * shells].reshape(3, shells, 2).sum(axis=2)


def _normalise(sums: Array) -> Array:
    return sums[0] / np.maximum(np.sqrt(sums[1] * sums[2]), np.finfo(float).tiny)


@kernel
def _half_shell_sums(first: Array, second: Array) -> Array:
    box = len(first)
    sums = np.zeros((3, 2 * box + 2))
    for z, y in np.ndindex(box, box):
        across = min(z, box - z) ** 2 + min(y, box - y) ** 2
        for x in range(first.shape[2]):
            a, b = complex(first[z, y, x]), complex(second[z, y, x])
            copies = 1.0 if x == 0 or 2 * x == box else 2.0
            shell = int(2 * math.sqrt(across + x * x) + 1e-9)
            sums[0, shell] += copies * a.real * b.real + copies * a.imag * b.imag
            sums[1, shell] += copies * a.real * a.real + copies * a.imag * a.imag
            sums[2, shell] += copies * b.real * b.real + copies * b.imag * b.imag
    return sums
