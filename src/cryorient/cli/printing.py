"""Results as text. Each layout turns a result's `to_dict()` into (label, value) lines."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

Result = Mapping[str, Any]
Lines = Iterator[tuple[str, str]]


def show(
    result: Result, layout: Callable[[Result], Lines], as_json: bool, written: Path | None = None
) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
        return
    lines = [*layout(result), *([("Wrote", str(written))] if written else [])]
    width = max(len(label) for label, _ in lines)
    for label, value in lines:
        print(one_line(f"{label:{width}}  {value}"))


def one_line(text: str) -> str:
    """Control characters from a user's file are shown, not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def inspection(result: Result) -> Lines:
    def known(value: float | None, unit: str) -> str:
        return f"{'?' if value is None else f'{value:g}'}{unit}"

    yield "Particles", f"{result['particles']:,} in {result['stacks']:,} stacks"
    yield "Images", f"{known(result['box'], ' px')} of {known(result['pixel_size_angstrom'], ' Å')}"
    for group in result["optics_groups"]:
        yield (
            f"Optics group {group['number']}",
            f"{group['particles']:,} particles, {known(group['box'], ' px')} of "
            f"{known(group['pixel_size_angstrom'], ' Å')}, {known(group['voltage_kv'], ' kV')}, "
            f"Cs {known(group['cs_mm'], ' mm')}, "
            f"amplitude contrast {known(group['amplitude_contrast'], '')}",
        )
    if defocus := result["defocus_range_angstrom"]:
        yield "Defocus", f"{defocus[0] / 1e4:.2f} to {defocus[1] / 1e4:.2f} µm"
    contrasts = {
        "bright": "bright particles",
        "dark": "dark particles; they are inverted when read",
        "unclear": "unclear; bright particles are assumed (see --contrast)",
    }
    yield "Contrast", contrasts.get(result["contrast"], "unknown")
    for label, key in (("Poses", "has_poses"), ("Half sets", "has_half_sets"), ("CTF", "has_ctf")):
        yield label, "present" if result[key] else "absent"
    yield from (("Bad stack", fault) for fault in result["bad_stacks"])
    if result["places_tried"]:
        yield "Looked in", f"{', '.join(result['places_tried'])}; set --root if elsewhere"
    else:
        yield "Stacks start at", result["root"]
    yield from (("Problem", problem) for problem in result["problems"])
    yield from ((name, lack or "can run") for name, lack in result["commands"].items())


def entry(result: Result) -> Lines:
    yield "Particles", " + ".join(f"{count:,}" for count in result["particles"])
    yield from _grid(result)


def model(result: Result) -> Lines:
    yield "Method", result["method"]
    yield from _grid(result)
    yield "Reference", f"{result['reference_resolution_angstrom']:.1f} Å at masked FSC 0.143"
    yield "Origins", f"searched within {result['origin_range_angstrom']:.1f} Å"


def prediction(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}"
    yield "Mean confidence", f"{result['mean_confidence']:.3f}"
    yield "Aligned to", f"{result['aligned_resolution_angstrom']:.1f} Å"


def classification(result: Result) -> Lines:
    sizes = result["class_sizes"]
    yield "Particles", f"{result['particles']:,}, with {result['neighbours']} neighbours each"
    yield "Off centre", f"{result['median_offset_angstrom']:.1f} Å median"
    yield (
        "Classes",
        f"{len(sizes)} by {result['method']}, of {min(sizes):,} to {max(sizes):,} particles",
    )
    yield "Quality", f"{result['median_quality']:.2f} median"


def reconstruction(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}"
    yield from _grid(result)
    if halves := result.get("halves"):
        if aligned := result["aligned_resolution_angstrom"]:
            yield "Aligned to", f"{aligned:.1f} Å; half maps agree that far even on noise"
        yield from _resolutions(halves, "Unmasked half-map FSC")


def pose_errors(result: Result) -> Lines:
    yield (
        "Particles",
        f"{result['particles']:,} ({result['symmetry']}, {result['prediction_type']})",
    )
    yield "Mean error (MAnE)", f"{result['mean_error_degrees']:.2f}°"
    yield "Weighted (wMAnE)", f"{result['weighted_mean_error_degrees']:.2f}°"
    yield "Median error", f"{result['median_error_degrees']:.2f}°"
    yield "Within 5°", f"{result['within_5_degrees']:.1%}"
    if (rmse := result["shift_rmse_angstrom"]) is None:
        yield "Shift error", "the prediction has no origins"
    else:
        yield (
            "Shift error",
            f"{rmse:.2f} Å RMS, {result['median_shift_error_angstrom']:.2f} Å median",
        )


def map_comparison(result: Result) -> Lines:
    for frequency, value in list(zip(result["frequency_per_angstrom"], result["fsc"], strict=True))[
        1:
    ]:
        yield f"{1 / frequency:7.2f} Å", f"{value:6.3f}"
    yield "PCC", f"{result['correlation']:.4f}"
    yield from _resolutions(result, "FSC")


def evaluation(result: Result) -> Lines:
    own = result["cryorient"]
    yield from pose_errors(own["poses"])
    for kind in ("masked", "unmasked"):
        scores = own[kind]
        versus = scores["predicted_vs_true"]
        yield (
            f"PCC with true map, {kind}",
            f"{versus['correlation']:.3f} (ΔPCC {scores['delta_pcc']:+.3f})",
        )
        resolutions = _resolutions(versus, "  FSC")
        for (label, text), name in zip(resolutions, _THRESHOLDS, strict=True):
            yield label, f"{text} (ΔFSC {scores[f'delta_fsc_{name}_angstrom']:+.2f} Å)"
    if borrowed := own["borrowed_from_truth"]:
        yield (
            "Borrowed",
            f"the maps use the true {' and '.join(borrowed)}, which flatters the method",
        )


_THRESHOLDS = {"0143": "0.143", "05": "0.5"}


def _grid(result: Result) -> Lines:
    yield "Grid", f"{result['box']} px of {result['pixel_size_angstrom']:.4g} Å"
    yield "Symmetry", result["symmetry"]


def _resolutions(comparison: Result, prefix: str) -> Lines:
    for name, threshold in _THRESHOLDS.items():
        resolution = comparison[f"resolution_{name}_angstrom"]
        text = (
            "none claimed: it is within reach of the alignment"
            if resolution is None
            else f"{resolution:.2f} Å"
        )
        yield (
            f"{prefix} {threshold}",
            text + ", limited by Nyquist" * comparison[f"limited_by_nyquist_{name}"],
        )
