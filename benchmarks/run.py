"""Time cryorient beside its peers, as whole processes, and print accuracy and ratios.

    python benchmarks/run.py [CASE ...] [--cesped PYTHON] [--aspire PYTHON] [--work FOLDER]

docs/benchmarks.md describes the cases and has the current figures.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import classes
import commands
import limits
import scaling
import tables
from timing import CRYORIENT, MPIRUN, REFEREE, run, timed

HERE = Path(__file__).resolve().parent
SHARED = ["betagal", "gpcr", "kinase-large", "betagal-picks"]
SHARED += ["ribosome-64", "ribosome-ctf", "ribosome-200", "ribosome-40k"]
# Cases that need nothing but cryorient. Any other name is built by the referee's make_case.py.
SIMULATED = {
    "simulated-small": {"symmetry": "C2", "particles": 1000, "box": 64, "snr": 0.05},
    "simulated-large": {"symmetry": "C1", "particles": 20_000, "box": 128, "snr": 0.01},
}


def build(name, folder, seed):
    if (folder / "info_0.json").exists():
        return
    if name in SIMULATED:
        flags = [f"--{key}={value}" for key, value in SIMULATED[name].items()]
        run([*CRYORIENT, "simulate", "-o", folder, "--seed", seed, *flags])
    else:
        run([sys.executable, REFEREE / "make_case.py", name, folder])


def poses_and_map(entry, out):
    """Train on half 0, then predict and reconstruct half 1."""
    group = json.loads((entry / "info_0.json").read_text())["symmetry"]
    truth, blind = entry / "particles_1.star", entry / "blind_1.star"
    options = ["--ctf", "--pad", "2", "--sym", group, "--skip_gridding"]
    files = ["--i", truth.name, "--o", out / "relion.mrc"]
    relion = timed([*MPIRUN, "-np", "2", "relion_reconstruct_mpi", *files, *options], cwd=entry)
    print(f"  relion_reconstruct_mpi  {relion}")
    jobs = {
        "reconstruct": [truth, "--symmetry", group, "-o", out / "map.mrc"],
        "train": [entry / "particles_0.star", "--symmetry", group, "-o", out / "model"],
        "predict": [out / "model", blind if blind.exists() else truth, "-o", out / "poses.star"],
    }
    for name, arguments in jobs.items():
        ours = timed([*CRYORIENT, name, *arguments, "--overwrite"])
        print(f"  {name:22}  {ours}  RELION's time over ours: {relion.seconds / ours.seconds:.2f}")
    maps = json.loads(
        run([*CRYORIENT, "fsc", out / "map.mrc", out / "relion.mrc", "--json"]).output
    )
    print(f"  correlation with RELION's map: {maps['correlation']:.4f}")
    score = [*CRYORIENT, "score", out / "poses.star", truth, "--symmetry", group, "--json"]
    errors = json.loads(run(score).output)
    print(
        f"  {errors['particles']:,} poses: {errors['within_5_degrees']:.1%} within 5°, "
        f"mean {errors['mean_error_degrees']:.2f}°, median {errors['median_error_degrees']:.2f}°"
    )


def evaluation(entry, out, cesped_python):
    """Evaluate our predictions with both programs, and compare the 15 figures."""
    run([*CRYORIENT, "benchmark", entry, "-o", out / "benchmark"])
    halves = [out / "benchmark" / f"predictions_{half}.star" for half in (0, 1)]
    options = ["--type", "SO3", "-o", out / "ours", "--overwrite", "--json"]
    ours = timed([*CRYORIENT, "evaluate", entry, *halves, *options])
    theirs = timed([cesped_python, HERE / "cesped_evaluate.py", entry, *halves, *MPIRUN])
    print(f"  cesped's evaluation     {theirs}")
    print(
        f"  {'evaluate':22}  {ours}  cesped's time over ours: {theirs.seconds / ours.seconds:.2f}"
    )
    metrics = json.loads(ours.output)
    for key, value in json.loads(theirs.output.splitlines()[-1]).items():
        print(f"    {key:32} ours {metrics[key]:9.4f}  cesped {value:9.4f}")


def measure(name, out, arguments):
    if name == "tables":
        return tables.compare(out)
    if name == "betagal-picks":
        return classes.experimental(out)
    if name == "limits":
        return limits.measure(arguments.seed)
    if name == "scaling":
        return scaling.measure(arguments.seed, out)
    entry = Path(arguments.work or out).resolve() / name
    build(name, entry, arguments.seed)
    if name.startswith("ribosome"):
        return classes.compare(entry, out, arguments.aspire and arguments.aspire.absolute())
    poses_and_map(entry, out)
    if size := SIMULATED.get(name):
        (out / "commands").mkdir()
        commands.measure(entry, size["symmetry"], size["particles"], size["box"], out / "commands")
    return arguments.cesped and evaluation(entry, out, arguments.cesped.absolute())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    usual = SHARED if REFEREE.exists() else []
    parser.add_argument(
        "cases", nargs="*", default=[*usual, *SIMULATED, "scaling", "limits", "tables"]
    )
    parser.add_argument("--cesped", type=Path, help="the Python of an environment with cesped")
    parser.add_argument("--aspire", type=Path, help="the Python of an environment with ASPIRE")
    parser.add_argument("--work", type=Path, help="keep the cases here, and reuse them")
    fresh = random.randrange(10**6)
    parser.add_argument("--seed", type=int, default=fresh, help="of simulated cases; a new one")
    arguments = parser.parse_args()
    beside_relion = set(arguments.cases) - {"scaling", "limits", "tables"}
    if beside_relion and not shutil.which("relion_reconstruct_mpi"):
        parser.error("RELION is needed: apt-get install --no-install-recommends relion openmpi-bin")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"seed {arguments.seed}")
    for name in arguments.cases:
        print(name)
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch), arguments)


if __name__ == "__main__":
    main()
