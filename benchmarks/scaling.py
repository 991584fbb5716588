"""Time and private memory with ten times the particles."""

from timing import CRYORIENT, run

COUNTS = (10_000, 100_000)


def measure(seed, out):
    results = {}
    for count in COUNTS:
        entry, size = out / str(count), ["--particles", count, "--box", 128, "--snr", 0.01]
        run([*CRYORIENT, "simulate", "-o", entry, "--seed", seed, *size])
        halves = [entry / f"particles_{half}.star" for half in (0, 1)]
        if count == COUNTS[0]:
            run([*CRYORIENT, "train", halves[0], "-o", out / "model"])
        jobs = {
            "predict": [out / "model", halves[1], "-o", out / "poses.star"],
            "reconstruct": [halves[1], "-o", out / "map.mrc"],
            "evaluate": [entry, halves[0], out / "poses.star", "-o", out / "evaluation"],
            "classify": [halves[1], "-o", out / "classes"],
            "solve": [halves[1], "--symmetry", "C1", "-o", out / "solve"],
        }
        for name, arguments in jobs.items():
            command = [*CRYORIENT, name, *arguments, "--overwrite"]
            if count == COUNTS[0]:
                run(command)
            results.setdefault(name, []).append(run(command))
    for name, (few, many) in results.items():
        print(
            f"  {name:12}{few.seconds:6.1f} s {few.private_gb:5.2f} GB"
            f"{many.seconds:8.1f} s {many.private_gb:5.2f} GB"
            f"  {many.seconds / few.seconds:.1f} times as long, "
            f"{many.private_gb / few.private_gb - 1:+.0%} memory"
        )
