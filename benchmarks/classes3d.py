"""`classify3d` and models of several states, on the referee's cases.

python benchmarks/classes3d.py CASES spike-mix ribosome-mix gpcr kinase-large gpcr-rough
python benchmarks/classes3d.py CASES spike-mix --raw     # from picks with no poses
python benchmarks/classes3d.py CASES spike-mix --model   # train on half 0, classify half 1
"""

import argparse
import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import CRYORIENT, REFEREE, run

import cryorient


def measured(*arguments):
    """The command's output, and its cost in words."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = run([*CRYORIENT, *arguments])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return done.output, f"{done}, {cpu_seconds:.1f} CPU s"


def accuracy(truth, found):
    """The referee's score, and how closely the first coordinate follows the state's number."""
    known, table = cryorient.read_particles(truth), cryorient.read_particles(found)
    if "refereeState" not in known.metadata:
        return ""
    text = " ".join(
        run([sys.executable, REFEREE / "score.py", "states", truth, found]).output.split()
    )
    if "cryorientCoordinate1" in table.metadata and len(table) == len(known):
        states = known.metadata.numbers("refereeState")
        coordinates = table.metadata.numbers("cryorientCoordinate1")[table.rows_matching(known)]
        correlation = np.corrcoef(states[states > 0], coordinates[states > 0])[0, 1]
        text += f" correlation {abs(correlation):.2f}"
    return text


def classify(case, out, raw, options):
    source = case / ("blind_0.star" if raw else "particles_0.star")
    output, cost = measured("classify3d", source, "-o", out, "--json", *options)
    result = json.loads(output)
    classes = [
        (round(c["share"], 2), c["symmetry"], c["resolution_angstrom"]) for c in result["classes"]
    ]
    print(case.name, cost, result["resembles"], classes)
    print("  ", accuracy(case / "particles_0.star", out / "particles.star"))


def predict(case, out, options):
    """The model of `classify3d`, which saw no labels, against that of `train`, with one state."""
    run([*CRYORIENT, "train", case / "particles_0.star", "-o", out / "one.safetensors", *options])
    for name in ("one", "model"):
        found = out / f"{name}.star"
        arguments = (out / f"{name}.safetensors", case / "blind_1.star", "-o", found, *options)
        print(f"   predict with {name}:", measured("predict", *arguments)[1])
    print("  ", accuracy(case / "particles_1.star", found))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", type=Path, help="holds a folder from make_case.py for each name")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--raw", action="store_true")
    parser.add_argument("--model", action="store_true")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--keep", type=Path, help="a folder for the outputs")
    arguments = parser.parse_args()
    options = ["--threads", arguments.threads, "--overwrite"]
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            case, out = arguments.cases / name, (arguments.keep or Path(scratch)) / name
            classify(case, out, arguments.raw, options)
            if arguments.model:
                predict(case, out, options)


if __name__ == "__main__":
    main()
