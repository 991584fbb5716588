"""The published entries (Sanchez-Garcia et al., arXiv:2311.06194), and where entries are kept."""

from dataclasses import dataclass
from pathlib import Path

from cryorient.arrays import PathArg
from cryorient.errors import InputError

USUAL_FOLDER = "~/tmp/cryoSupervisedDataset"  # cesped's, so that the two share their downloads
MASK_RECORD = 11092291


@dataclass(frozen=True)
class Published:
    """One entry on Zenodo. What its authors do not state is None.

    Attributes:
        records: of halves 0 and 1.
        mask: the entry whose mask it uses.
        baseline_degrees: the mean error that was published for Image2Sphere.
        images_of: the entry whose stacks it uses, if it has none of its own.
    """

    records: tuple[int, int]
    mask: str
    symmetry: str | None = None
    box: int | None = None
    baseline_degrees: float | None = None
    images_of: str | None = None


PUBLISHED = {
    "TEST": Published((10998049, 10998591), "11120", "C1"),
    "10166": Published((8353634, 8353702), "10166", "C1", 284, 15.7),
    "10280": Published((8353722, 8353737), "10280", "C2", 182, 17.8),
    "10374": Published((8386774, 8386881), "10374", "C2", 216, 35.0),
    "10399": Published((11099225, 11093190), "10399", baseline_degrees=25.5),
    "10409": Published((8386582, 8386660), "10409", "C1", 240, 45.3),
    "10648": Published((8387534, 8390711), "10648", "D2", 222, 13.3),
    "10786": Published((8352275, 8352281), "10786", "C1", 184, 32.6),
    "11120": Published((8352296, 8352300), "11120", "C1", 232, 44.7),
    "consensus_10648": Published((11092025, 11092048), "10648", "D2", 222, images_of="10648"),
    "simulated_10648": Published((11098206, 11098270), "10648", baseline_degrees=6.0),
}


def benchmark_folder(folder: PathArg | None) -> Path:
    return Path(USUAL_FOLDER if folder is None else folder).expanduser()


def half_files(folder: Path, half: int) -> tuple[Path, Path, Path]:
    """The stack, the info file and the table of one half of an entry."""
    if half not in (0, 1):
        raise InputError(f"the half must be 0 or 1, not {half!r}")
    stack = folder / f"particles_{half}.mrcs"
    return stack, folder / f"info_{half}.json", stack.with_suffix(".star")


def marker(folder: Path, record: int) -> Path:
    """The file by which cesped knows that a half is complete. A local half's record is 0 or 1."""
    return folder / f"SUCCESSFUL_DOWNLOAD_{record}.txt"


def local_halves(folder: PathArg | None) -> list[tuple[str, int]]:
    """(name, half) of each table in a benchmark folder."""
    tables = sorted(benchmark_folder(folder).glob("*/particles_[01].star"))
    return [(table.parent.name, int(table.stem[-1])) for table in tables]
