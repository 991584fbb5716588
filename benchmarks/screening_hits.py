"""Hits, false hits and detection limits of `screen`, on the referee's rough particles.

python benchmarks/screening_hits.py FOLDER [PART ...]   # the cases are built there once
"""

import argparse
import importlib
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.spatial.transform import Rotation
from timing import REFEREE

import cryorient

sys.path.insert(0, str(REFEREE))
make_case, make_particles, make_rough = map(
    importlib.import_module, ("make_case", "make_particles", "make_rough")
)

DATA = REFEREE.parent / "data"
LIKE_CAMPAIGN = f"--halves 1 --box 80 --angpix 2.2 --snr 0.05 {make_case.ICE}"
# The referee's own campaign, and one on a nearly symmetric molecule, where many poses are wrong.
CAMPAIGNS = {"campaign": (), "campaign-7tu9": ("7tu9", (10, -8, 5), 70)}
CAMPAIGN_SETS = ("apo", "half-bound", "part-bent", "bent-bound", "apo-off-scale")
NEAR_ANGSTROM, POCKETS_APART_ANGSTROM = 5.0, 24.0
OCCUPANCIES, SIZES, COUNTS = (0.3, 0.5, 1.0), (6, 12, 25), (2500, 5000, 10_000, 20_000)


def rough(folder, shares, options, defocus_angstrom=(8000, 22000), favoured=None):
    """make_rough.py's particles, with a range of defocus and a rotation of the favoured views."""
    plain_views = make_particles.viewing_directions

    def views(*arguments):
        return (favoured or Rotation.identity()).apply(plain_views(*arguments))

    def table(*arguments):
        rows = make_particles.particle_table(*arguments)
        stated = rows.rlnDefocusU - 300
        change = np.interp(stated, (8000, 22000), defocus_angstrom) - stated
        return rows.assign(
            rlnDefocusU=rows.rlnDefocusU + change, rlnDefocusV=rows.rlnDefocusV + change
        )

    words = [folder, *shares, "--shares", *shares.values(), *f"{LIKE_CAMPAIGN} {options}".split()]
    if not (folder / "blind_0.star").exists():
        with (
            patch.object(sys, "argv", ["make_rough.py", *map(str, words)]),
            patch.object(make_particles, "viewing_directions", views),
            patch.object(make_rough, "particle_table", table),
        ):
            make_rough.main()
    return folder / "blind_0.star"


def built_campaign(work, name):
    if not (work / name / "apo-off-scale/blind_0.star").exists():
        make_case.campaign(work / name, *CAMPAIGNS[name])
    return work / name


def ligand_free_sets(work, count=40):
    bare, tables = built_campaign(work, "campaign") / "bare.npz", []
    for seed in range(100, 100 + count):
        rng = np.random.default_rng(seed)
        nearest = rng.uniform(5000, 15000)
        options = (
            f"--n {rng.integers(20, 31) * 100} --preferred {rng.uniform(0, 0.7)} "
            f"--junk {rng.uniform(0, 0.3)} --seed {seed}"
        )
        defocus = nearest, nearest + rng.uniform(5000, 15000)
        favoured = Rotation.random(random_state=rng)
        tables.append(rough(work / f"free-{seed}", {bare: 1}, options, defocus, favoured))
    return tables


def trained(folder):
    return cryorient.train(folder / "particles_0.star", symmetry="C1")


def describe(row, ligand=None):
    words = [f"{row['folder']:24} {row['verdict'] or row['status']}"]
    if row["status"] == "ok":
        words += ["{resolution_angstrom:.2f} Å, pixel {pixel_size_angstrom:.4f} Å".format(**row)]
    for hit in row["hits"]:
        words += ["{sigma:.1f} σ, occupancy {occupancy:.2f} ± {occupancy_sd:.2f}".format(**hit)]
        if ligand is not None:
            words[-1] += f", {np.linalg.norm(hit['position_angstrom'] - ligand):.1f} Å off"
    print("; ".join(words + [change["kind"] for change in row["changes"]]))


def campaigns(work, out):
    for name in CAMPAIGNS:
        folder = built_campaign(work, name)
        tables = [folder / own / "blind_0.star" for own in CAMPAIGN_SETS]
        for row in cryorient.screen(trained(folder / "training"), tables, out / name):
            describe(row, np.loadtxt(folder / "ligand.txt"))


def false_hits(work, out):
    tables = ligand_free_sets(work)
    rows = cryorient.screen(trained(work / "campaign/training"), tables, out / "false_hits")
    print(dict(Counter(row["verdict"] or row["status"] for row in rows)))
    print("with a hit if judged alone:", sum(bool(r["hits"] + r["discounted_hits"]) for r in rows))
    errors = [abs(row["magnification"] - 1) for row in rows if row["status"] == "ok"]
    print(f"largest error of the pixel size: {max(errors):.2%}")


def weak_ligand(work, out):
    """25 atoms in 30% of 20,000 particles, against the campaign's model of 8,000."""
    folder = built_campaign(work, "campaign")
    atoms = dict(np.load(folder / "bound.npz"))  # the ligand's 40 come first
    state = save_atoms(work / "bound-25.npz", atoms, np.r_[:25, 40 : len(atoms["xyz"])])
    table = rough(work / "weak", {folder / "bare.npz": 0.7, state: 0.3}, "--n 20000 --seed 60")
    (row,) = cryorient.screen(trained(folder / "training"), table, out / "weak_ligand")
    describe(row, atoms["xyz"][:25].mean(axis=0))


def limits(work, out):
    """One molecule has a pocket for each size and occupancy. The model has 20,000 particles."""
    atoms = dict(np.load(DATA / "molecules/8wg7.npz"))
    xyz, centres = atoms["xyz"].astype(float), []
    for atom in np.random.default_rng(0).permutation(xyz):
        if all(np.linalg.norm(atom - own) > POCKETS_APART_ANGSTROM for own in centres):
            centres.append(atom)
    pockets = {
        kind: np.argsort(np.linalg.norm(xyz - centre, axis=1))[: kind[1]]
        for kind, centre in zip(product(OCCUPANCIES, SIZES), centres, strict=False)
    }

    def state(least):
        absent = [rows for (occupancy, _), rows in pockets.items() if occupancy < least]
        rows = np.setdiff1d(np.arange(len(xyz)), np.concatenate([[], *absent]))
        return save_atoms(work / f"pockets-{least}.npz", atoms, rows)

    rough(work / "pockets-bare", {state(2): 1}, f"--n {COUNTS[-1]} --seed 61")
    shares = dict(zip(map(state, OCCUPANCIES), np.diff([0, *OCCUPANCIES]), strict=True))
    table = rough(work / "pockets-bound", shares, f"--n {COUNTS[-1]} --seed 62")
    model, particles = trained(work / "pockets-bare"), cryorient.read_particles(table)
    for count in COUNTS:
        particles[:count].save(part := out / f"{count}.star")
        (row,) = cryorient.screen(model, part, out / f"limits-{count}")
        found = {
            kind: hit
            for (kind, rows), hit in product(pockets.items(), row["hits"])
            if np.linalg.norm(hit["position_angstrom"] - xyz[rows].mean(axis=0)) < NEAR_ANGSTROM
        }
        print(f"{count} particles: {row['verdict']}, {len(row['hits']) - len(found)} false hits")
        for (occupancy, size), hit in found.items():
            print(f"  {size} atoms at {occupancy}: {hit['sigma']:.1f} σ, {hit['occupancy']:.2f}")


def experimental(_, out):
    """Alternate micrographs against a model of the rest, and KLH's near exposures against far."""

    def by_micrograph(particles):
        names = np.array(particles.table["rlnMicrographName"])
        even = np.unique(names, return_inverse=True)[1] % 2 == 0
        return particles[even], particles[~even]

    def from_nothing(particles, group):
        first = cryorient.abinitio(particles, out / f"{group}.mrc", symmetry=group)
        return cryorient.train(particles, symmetry=group, reference=first.map)

    def screened(name, model, particles):
        particles.save(out / f"{name}.star")
        describe(cryorient.screen(model, out / f"{name}.star", out / name)[0])

    even, odd = by_micrograph(cryorient.read_particles(DATA / "betagal/particles_posed.star"))
    screened("betagal-odd", cryorient.train(even, symmetry="D2"), odd)
    screened("betagal-even", cryorient.train(odd, symmetry="D2"), even)
    far, near = (
        cryorient.read_particles(DATA / f"klh/particles_{own}.star") for own in ("far", "near")
    )
    screened("klh-near", from_nothing(far, "D5"), near)
    even, odd = by_micrograph(cryorient.read_particles(DATA / "apoferritin/particles.star"))
    make_case.apoferritin(out)
    screened(
        "apoferritin-odd", cryorient.train(even, symmetry="O", reference=out / "reference.mrc"), odd
    )


def save_atoms(path, atoms, rows):
    np.savez(path, xyz=atoms["xyz"][rows], number=atoms["number"][rows], symmetry="C1")
    return path


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (campaigns, false_hits, weak_ligand, limits, experimental)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--keep", type=Path, help="a new folder to leave the screens in")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            parts[name](arguments.folder.resolve(), (arguments.keep or Path(scratch)).resolve())
