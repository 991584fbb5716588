"""Every command that computes, as a whole process and as a Python call."""

import sys

from timing import CRYORIENT, run

LONG_SECONDS, MANY = 8, 10_000

# The time is the call's own, with the function imported. Memory is that of the process.
CALL = """
import time, cryorient
function = getattr(cryorient, {function!r})
start = time.perf_counter()
function(*{arguments!r}, **{options!r})
print(time.perf_counter() - start)
"""


def jobs(entry, group, particles, box, out):
    """Each command's arguments, options and output. A job may use the outputs of earlier ones."""
    first, second = entry / "particles_0.star", entry / "particles_1.star"
    model, poses, symmetric = out / "model", out / "poses.star", {"symmetry": group}
    predictions = [out / "benchmark" / f"predictions_{half}.star" for half in (0, 1)]
    return {
        "simulate": (
            [entry / "truth.mrc"],
            {"particles": particles, "box": box},
            out / "simulated",
        ),
        "inspect": ([second], {}, None),
        "train": ([first], symmetric, model),
        "predict": ([model, second], {}, poses),
        "refine": ([model, poses], {}, out / "refined.star"),
        "distribution": ([model, second], {}, out / "distribution"),
        "score": ([poses, second], symmetric, None),
        "reconstruct": ([second], symmetric, out / "map.mrc"),
        "fsc": ([out / "map.mrc", entry / "truth.mrc"], {}, None),
        "benchmark": ([entry], {}, out / "benchmark"),
        "evaluate": ([entry, *predictions], {}, out / "evaluation"),
        "preprocess": ([second], {"box": box}, out / "preprocessed"),
        "screen": ([model, second], {}, out / "screen"),
        "classify": ([second], {}, out / "classes"),
        "abinitio": ([second], symmetric, out / "first.mrc"),
        "symmetry": ([second], {}, out / "symmetry"),
        "solve": ([second], symmetric, out / "solve"),
    }


def measure(entry, group, particles, box, out):
    print(f"  {'':14}{'command':>17}{'Python':>19}")
    for name, (arguments, options, output) in jobs(entry, group, particles, box, out).items():
        flags = [word for key, value in options.items() for word in (f"--{key}", value)]
        flags += ["-o", output, "--overwrite"] if output else []
        command = run([*CRYORIENT, name, *arguments, *flags])
        if command.seconds < LONG_SECONDS or particles < MANY:  # it may have had to compile
            command = run([*CRYORIENT, name, *arguments, *flags])
        options = {key.replace("particles", "particles_per_half"): v for key, v in options.items()}
        code = CALL.format(
            function=name.replace("symmetry", "find_symmetry"),
            arguments=list(map(str, arguments)),
            options=options | ({"output": str(output), "overwrite": True} if output else {}),
        )
        call = run([sys.executable, "-c", code])
        call.seconds = float(call.output)
        print(f"  {name:14}{command}  {call}")
