"""Images in real space, as the reader delivers them."""

from dataclasses import dataclass

from cryorient.arrays import Array
from cryorient.geometry import Poses
from cryorient.imaging import Ctf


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
