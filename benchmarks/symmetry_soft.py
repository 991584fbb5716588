"""How often `symmetry` is right on molecules that bend and mix, made by the referee.

python benchmarks/symmetry_soft.py FOLDER [--seed N] [--cases 0 1 ...]

Every case has three neighbours, ice, defocus errors and 15% junk. Half of the molecules are PDB
entries and half are made up. The cases are built in FOLDER once.
"""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from timing import REFEREE, run

import cryorient
from cryorient.simulation.molecules import generate_molecule

CASES, BOX, BOX_PER_DIAMETER = 40, 48, 1.45
# 7TU9 is left out: pixels this coarse do not show what breaks its C5.
ENTRIES = sorted(
    path for path in (REFEREE.parent / "data/molecules").glob("*.npz") if path.stem != "7tu9"
)
GROUPS = ("C1", "C2", "C3", "C4", "C5", "C6", "D2", "D3", "D4", "D5", "D7", "T", "O")
KINDS = (
    *("squashed", "with another molecule", "squashed", "a minority broken"),
    *("squashed", "broken and squashed", "with another molecule", "a majority broken"),
)
ROUGH = (
    f"--n 2000 --halves 1 --box {BOX} --snr 0.1 --ice 0.4 --defocus-error 300 --blur 40 "
    "--neighbours 3 --spacing 0.65 --junk 0.15"
)
# The part that breaks a group: its fraction of the atoms, and its move over the diameter.
DOMAIN_FRACTION, DOMAIN_MOVE = 0.08, 0.1


def made_up(rng):
    name = rng.choice(GROUPS)
    xyz = generate_molecule(cryorient.point_group(name), rng).positions_angstrom
    return {"xyz": xyz, "number": np.full(len(xyz), 50), "symmetry": name}


def diameter(atoms):
    return 2 * np.linalg.norm(atoms["xyz"], axis=1).max()


def with_a_domain_moved(atoms, rng):
    """The atoms nearest to one that lies far from z swing sideways."""
    xyz = atoms["xyz"].astype(float)
    centre = xyz[rng.choice(np.argsort(np.hypot(*xyz.T[:2]))[-len(xyz) // 5 :])]
    distances = np.linalg.norm(xyz - centre, axis=1)
    move = np.cross(centre, rng.normal(size=3))
    move *= DOMAIN_MOVE * diameter(atoms) / np.linalg.norm(move)
    xyz[distances < np.quantile(distances, DOMAIN_FRACTION)] += move
    return atoms | {"xyz": xyz, "symmetry": "C1"}


def with_the_mass_of(atoms, other):
    """Shrunk, if need be, to fit the other's box."""
    xyz = atoms["xyz"] * min(diameter(other) / diameter(atoms), 1)
    number = atoms["number"] * other["number"].sum() / atoms["number"].sum()
    return atoms | {"xyz": xyz, "number": number}


def build(folder, case, seed):
    """The case's description, with the group of its commonest state."""
    if (note := folder / "case.json").exists():
        return json.loads(note.read_text())
    rng, kind = np.random.default_rng([seed, case]), KINDS[case // 2 % len(KINDS)]
    entry = np.random.default_rng(seed).permutation(ENTRIES)[case // 2 % len(ENTRIES)]
    first = made_up(rng) if case % 2 else dict(np.load(entry))
    squash, shares = f"--squash {rng.uniform(0.03, 0.06):.3f}", "--shares 0.7 0.3"
    broken = with_a_domain_moved(first, rng)
    states, options = {
        "squashed": ([first], squash),
        "with another molecule": ([first, with_the_mass_of(made_up(rng), first)], shares),
        "a minority broken": ([first, broken], shares),
        "a majority broken": ([broken, first], shares),
        "broken and squashed": ([broken], squash),
    }[kind]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"state_{number}.npz" for number in range(len(states))]
    for path, atoms in zip(paths, states, strict=True):
        np.savez(path, **atoms)
    pixel_size = BOX_PER_DIAMETER * diameter(first) / BOX
    flags = f"{ROUGH} {options} --angpix {pixel_size:.2f} --seed {rng.integers(2**31)}"
    run([sys.executable, REFEREE / "make_rough.py", folder, *paths, *flags.split()])
    molecule = f"{'made-up' if case % 2 else entry.stem} {first['symmetry']}"
    description = {"molecule": molecule, "kind": kind, "truth": str(states[0]["symmetry"])}
    note.write_text(json.dumps(description))
    return description


def outcome_of(folder, case, seed):
    molecule, kind, truth = build(folder, case, seed).values()
    start = time.process_time()
    found = cryorient.find_symmetry(folder / "blind_0.star", threads=1)
    outcome = "undecided" if found.group is None else "right" if found.group == truth else "wrong"
    print(
        f"{case:2} {molecule}, {kind}: {outcome}, {found!r}, in "
        f"{time.process_time() - start:.0f} CPU s" + ("" if found.group else f" ({found.reason})"),
        flush=True,
    )
    return outcome


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, nargs="+", default=range(CASES))
    args = parser.parse_args()
    counts = Counter(outcome_of(args.folder / f"{args.seed}-{n}", n, args.seed) for n in args.cases)
    print(", ".join(f"{counts[name]} {name}" for name in ("right", "undecided", "wrong")))
