"""`solve` on experimental and rough particles, scored by the referee. It needs ../shared.

python benchmarks/solve.py WORK_FOLDER [CASE ...]

The case `hands` solves a small, rough simulation of each of the public molecules.
"""

import json
import sys
from pathlib import Path

import numpy as np
from timing import CRYORIENT, REFEREE, run

DATA = REFEREE.parent / "data"


def referee(script, *arguments):
    return run([sys.executable, REFEREE / script, *arguments]).output


def case(work, name):
    if not (work / name).exists():
        referee("make_case.py", name, work / name)
    return work / name


def solve(out, table, *options):
    done = run([*CRYORIENT, "solve", table, "-o", out, "--overwrite", "--json", *options])
    result = json.loads(done.output)
    claim = result["resolution_angstrom"]
    print(
        f"{out.name:28}{done}  {result['group']}, {claim and round(claim, 2)} Å, {result['hand']}"
    )
    return result


def score(*arguments):
    scores = json.loads(referee("score.py", *arguments))
    print("   ", scores)
    return scores


def apoferritin(work, name, *options):
    folder, out = case(work, "apoferritin"), work / f"solve-{name}"
    solve(out, DATA / "apoferritin/particles.star", *options)
    for truth in ("truth.mrc", "mirror.mrc"):
        score("map", folder / truth, out / "map.mrc", folder / "mask.mrc")


def simulated(folder, out, group):
    result = solve(out, folder / "blind_0.star", "--symmetry", group)
    files = (folder / "particles_0.star", out / "particles.star", group, out / "map.mrc")
    return result, score("free-poses", *files)


def betagal(work):
    solve(out := work / "solve-betagal", DATA / "betagal/particles_all_ctf.star")
    score("free-poses", DATA / "betagal/particles_posed.star", out / "particles.star", "D2")


def klh(work):
    solve(out := work / "solve-klh", DATA / "klh/particles_far.star", "--symmetry", "D5")
    for exposure in ("far", "near"):
        files = (out / "model.safetensors", DATA / f"klh/particles_{exposure}.star")
        run([*CRYORIENT, "predict", *files, "-o", out / f"{exposure}.star", "--overwrite"])
    score("pairs", out / "far.star", out / "near.star", "D5")


def hands(work, runs=20):
    """The smallest molecules first, and then again with other seeds."""
    atoms = {path: np.load(path) for path in DATA.glob("molecules/*.npz")}
    sizes = {path: 2 * np.linalg.norm(own["xyz"], axis=1).max() for path, own in atoms.items()}
    molecules = [path for path in sorted(sizes, key=sizes.get) if sizes[path] < 180]
    verdicts = []
    for seed in range(runs):
        path, folder = molecules[seed % len(molecules)], work / f"hand-{seed}"
        box = 8 * round(1.3 * sizes[path] / 2.1 / 8)
        options = f"--n 1500 --halves 1 --box {box} --angpix 2.1 --snr 0.1 --ice 0.4 --blur 40"
        if not folder.exists():
            referee("make_rough.py", folder, path, *options.split(), "--seed", 100 + seed)
        result, scores = simulated(
            folder, work / f"solve-{path.stem}-{seed}", str(atoms[path]["symmetry"])
        )
        if scores["resolution_angstrom"] <= 5.5:
            is_decided = result["hand"] == "right"
            verdicts.append(
                "undecided" if not is_decided else "wrong" if scores["mirrored"] else "right"
            )
    print({verdict: verdicts.count(verdict) for verdict in ("right", "undecided", "wrong")})


def main():
    work = Path(sys.argv[1]).resolve()
    work.mkdir(parents=True, exist_ok=True)
    cases = {
        "betagal": lambda: betagal(work),
        "klh": lambda: klh(work),
        "apoferritin-reference": lambda: apoferritin(
            work,
            "apoferritin-reference",
            "--reference",
            case(work, "apoferritin") / "reference.mrc",
        ),
        "apoferritin": lambda: apoferritin(work, "apoferritin"),
        "gpcr-rough": lambda: simulated(case(work, "gpcr-rough"), work / "solve-gpcr-rough", "C1"),
        "gpcr-junk": lambda: simulated(case(work, "gpcr-junk"), work / "solve-gpcr-junk", "C1"),
        "hands": lambda: hands(work),
    }
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[2:] or cases:
        cases[name]()


if __name__ == "__main__":
    main()
