"""`demo`, `inspect` and `simulate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles
from cryorient.cli.printing import Lines, Result

app = Typer()


@app.command()
def demo(
    output: options.OutputFolder = Path("cryorient-demo"),
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Simulate a molecule, and run every job on it, with reports."""
    result = cryorient.demo(output, seed=seed, threads=threads, overwrite=overwrite)
    printing.show(result.to_dict(), printing.evaluation, json, output / "report.html")


@app.command()
@opens_particles
def inspect(particles: options.ParticlesPath, threads: Threads = None, json: Json = False) -> None:
    """Show counts, optics, the contrast sign, outliers, duplicates, and what is damaged."""
    printing.show(cryorient.inspect(particles, threads=threads).to_dict(), _inspection_lines, json)


@app.command()
def simulate(
    output: options.OutputFolder,
    source: Annotated[
        Path | None,
        Argument(
            metavar="[MAP_OR_MODEL]",
            help="An MRC map, or a PDB or mmCIF model. By default a molecule is made up.",
        ),
    ] = None,
    symmetry: Annotated[
        str, Option(metavar="G", help="The point group to generate, or that the source has.")
    ] = "C1",
    particles: Annotated[int, Option(help="In each half.")] = 2000,
    box: Annotated[int | None, Option(help="Of the images, in pixels.")] = None,
    pixel_size: Annotated[
        float | None, Option(help="Of the images, and of a map that has none, in Å.")
    ] = None,
    snr: Annotated[float, Option(help="The signal's variance over the noise's.")] = 0.05,
    shift: Annotated[float, Option(help="The standard deviation of the origins, in Å.")] = 3.0,
    ctf: Annotated[bool, Option(help="Apply a CTF.")] = True,
    ligand: Annotated[
        int, Option(metavar="ATOMS", help="Add a ligand of this size to each subunit.")
    ] = 0,
    junk: Annotated[
        float, Option(metavar="SHARE", help="Of the images: empty, ice or another protein.")
    ] = 0.0,
    rough: Annotated[
        bool,
        Option("--rough", help="Add ice, neighbours, blur, motion, a micelle and favoured views."),
    ] = False,
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a CESPED entry with known poses."""
    entry = cryorient.simulate(
        source,
        output,
        symmetry=symmetry,
        particles_per_half=particles,
        box=box,
        pixel_size_angstrom=pixel_size,
        snr=snr,
        shift_sd_angstrom=shift,
        ctf=ctf,
        ligand_atoms=ligand,
        junk_share=junk,
        rough=rough,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(entry.to_dict(), _entry_lines, json, output)


def _inspection_lines(result: Result) -> Lines:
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
        "unclear": "unclear; a model can settle it, or else pass --contrast",
    }
    yield "Contrast", contrasts.get(result["contrast"], "unknown")
    if result["images"]:
        yield from _image_lines(result["images"], result["particles"])
    duplicates = result["duplicates"]
    repeated = f"{duplicates or 0:,} rows repeat a molecule; each is kept in one half set"
    yield "Duplicates", {None: "unknown", 0: "none"}.get(duplicates, repeated)
    yield "Point group", result["symmetry"] or "not recorded"
    for label, key in (("Poses", "has_poses"), ("Half sets", "has_half_sets"), ("CTF", "has_ctf")):
        yield label, "present" if result[key] else "absent"
    yield from (("Bad stack", fault) for fault in result["bad_stacks"])
    if result["places_tried"]:
        yield "Looked in", f"{', '.join(result['places_tried'])}; set --root if elsewhere"
    else:
        yield "Stacks start at", result["root"]
    yield from (("Problem", problem) for problem in result["problems"])
    yield from ((name, lack or "can run") for name, lack in result["commands"].items())


def _image_lines(images: Result, particles: int) -> Lines:
    found = [listed for listed in images["outliers"].values() if listed["count"]]
    among = "" if images["checked"] == particles else f" among {images['checked']:,} checked"
    if not found:
        yield "Outliers", f"none{among}"
    for listed in found:
        names = ", ".join(listed["names"][:5]) + (", …" if listed["count"] > 5 else "")
        yield "Outliers", f"{listed['count']:,}{among} {listed['meaning']}: {names}"
    radius = images["mask_radius_angstrom"]
    yield "Mask", f"beyond {radius:.0f} Å from the centre" if radius else "none"
    edges = {kind: images[f"{kind}_pass_angstrom"] for kind in ("low", "high")}
    filters = [f"{kind}-passed at {edge:.3g} Å" for kind, edge in edges.items() if edge]
    yield "Filter", ", ".join(filters) or "none"


def _entry_lines(result: Result) -> Lines:
    yield "Particles", " + ".join(f"{count:,}" for count in result["particles"])
    yield from printing.grid(result)
