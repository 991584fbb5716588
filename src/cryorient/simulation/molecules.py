"""Molecules to simulate: atomic models, and ones that are made up."""

import math
from dataclasses import dataclass
from pathlib import Path

import gemmi
import numpy as np

from cryorient.arrays import Array, PathArg
from cryorient.compute.threads import pieces
from cryorient.errors import InputError
from cryorient.geometry import PointGroup
from cryorient.imaging import Grid
from cryorient.maps.volume import Map, read_map

MAP_SUFFIXES = {".mrc", ".map"}
B_FACTOR_ANGSTROM2 = 80.0
RESIDUE_STEP_ANGSTROM = 3.8
RESIDUE_VOLUME_ANGSTROM3 = 135.0
RESIDUES = 2400
DOMAINS = 5


@dataclass(frozen=True)
class Molecule:
    """Atoms at (n, 3) positions (x, y, z) about the centre, with (n,) scattering strengths.

    `centre_angstrom` is where that centre lay in the model's own coordinates.
    """

    positions_angstrom: Array
    strengths: Array
    centre_angstrom: tuple[float, ...] = (0, 0, 0)

    @property
    def diameter_angstrom(self) -> float:
        return 2 * float(np.linalg.norm(self.positions_angstrom, axis=1).max())

    def density(self, grid: Grid) -> Map:
        """Gaussian atoms, blurred by a B-factor or as far as the pixels require."""
        if self.diameter_angstrom > grid.side_angstrom:
            raise InputError(
                f"the molecule is {self.diameter_angstrom:.0f} Å across and does not fit {grid}; "
                "raise --box or --pixel-size"
            )
        width = max(math.sqrt(B_FACTOR_ANGSTROM2 / 8) / np.pi / grid.pixel_size_angstrom, 0.55)
        steps = np.arange(-math.ceil(3 * width), math.ceil(3 * width) + 1)
        density = np.zeros(grid.box**3, np.float32)
        for piece in pieces(len(self.strengths), 2**21 // len(steps) ** 3):
            centres = (
                self.positions_angstrom[piece].T[..., None] / grid.pixel_size_angstrom
                + grid.box // 2
            )
            voxels = np.rint(centres).astype(int) + steps
            profiles = np.exp(-((voxels - centres) ** 2) / (2 * width**2))
            x, y, z = profiles / profiles.sum(axis=2, keepdims=True)
            values = np.einsum("n,nz,ny,nx->nzyx", self.strengths[piece], z, y, x)
            x, y, z = voxels.clip(0, grid.box - 1)
            index = (z[:, :, None, None] * grid.box + y[:, None, :, None]) * grid.box + x[
                :, None, None
            ]
            np.add.at(density, index.ravel(), values.astype(np.float32).ravel())
        return Map(density.reshape((grid.box,) * 3), grid.pixel_size_angstrom)


def read_map_or_model(source: Map | PathArg, pixel_size_angstrom: float | None) -> Map | Molecule:
    if isinstance(source, Map):
        return source
    path = Path(source)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if Path(path.name.lower().removesuffix(".gz")).suffix in MAP_SUFFIXES:
        return read_map(path, fallback_angstrom=pixel_size_angstrom)
    return read_model(path)


def read_model(path: Path) -> Molecule:
    """The first biological assembly of a PDB or mmCIF file, moved to its centre of mass."""
    try:
        structure = gemmi.read_structure(str(path))
        structure.remove_waters()
        model = structure[0]
        if len(structure.assemblies):
            model = gemmi.make_assembly(
                structure.assemblies[0], model, gemmi.HowToNameCopiedChain.Dup
            )
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"{path}: is not a readable PDB or mmCIF model: {error}") from error
    atoms = np.array(
        [(*a.atom.pos.tolist(), a.atom.element.atomic_number * a.atom.occ) for a in model.all()]
    )
    if not len(atoms) or not np.isfinite(atoms).all() or atoms[:, 3].sum() <= 0:
        raise InputError(f"{path}: holds no usable atoms")
    positions, strengths = atoms[:, :3], atoms[:, 3]
    centre = np.average(positions, axis=0, weights=strengths)
    return Molecule(positions - centre, strengths, tuple(centre.tolist()))


def generate_molecule(
    group: PointGroup, rng: np.random.Generator, largest_angstrom: float = math.inf
) -> Molecule:
    """A made-up protein of 260 kDa or more, shrunk if its diameter would pass the largest.

    Each subunit is a chain that wanders through several domains.
    """
    residues = max(RESIDUES // len(group), 150) // DOMAINS
    domain_radius = (3 * residues * RESIDUE_VOLUME_ANGSTROM3 / (4 * np.pi)) ** (1 / 3)
    subunit = _direction(rng) * domain_radius * 0.8 * math.sqrt(min(len(group), 60) - 1)
    chain = []
    for _ in range(DOMAINS):
        centre = subunit + 1.4 * domain_radius * _direction(rng)
        position, heading = centre, _direction(rng)
        for _ in range(residues):
            strayed = np.linalg.norm(position - centre) > domain_radius
            pull = (centre - position) / domain_radius if strayed else 0
            heading = heading + pull + 0.5 * _direction(rng)
            heading /= np.linalg.norm(heading)
            position = position + RESIDUE_STEP_ANGSTROM * heading
            chain.append(position)
    positions = (np.array(chain) @ group.operators.transpose(0, 2, 1)).reshape(-1, 3)
    molecule = Molecule(positions - positions.mean(axis=0), np.ones(len(positions)))
    scale = min(largest_angstrom / molecule.diameter_angstrom, 1)
    return Molecule(scale * molecule.positions_angstrom, molecule.strengths)


def _direction(rng: np.random.Generator) -> Array:
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)
