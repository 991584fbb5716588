"""Damaged files are read or refused, and never crash. CRYORIENT_FUZZ_ROUNDS makes it longer."""

import gzip
import os
import random
import re
from contextlib import suppress

import pytest
from projects import ABERRATIONS, write_cs

import cryorient
from cryorient import InputError

ROUNDS = int(os.environ.get("CRYORIENT_FUZZ_ROUNDS", 60))
TOKENS = [
    b"",
    b"nan",
    b"-inf",
    b"1e308",
    b"1e30",
    b"-1",
    b"0",
    b"9" * 30,
    b'""',
    b"'",
    b"#",
    b"@",
    b"\0",
    b"\xff",
]
TOKENS += [
    b"\n",
    b"loop_",
    b"\ndata_optics\n",
    b"_x",
    b"[",
    b"O",
    b"1@" + b"a" * 5000,
    b"1@/",
    b"1@a\0",
]


def damage(content, rng, reach):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        words = list(re.finditer(rb"[^\s',()]+", content[:reach]))
        if not words:
            break
        start, end = rng.choice(words).span()
        match rng.randrange(6):
            case 0:
                content[start:end] = rng.choice(TOKENS)
            case 1:
                content[start:end] = rng.choice(words)[0]
            case 2:
                content[start:end] = rng.choice(TOKENS).ljust(end - start)[: end - start]
            case 3 | 4:
                content[rng.randrange(min(len(content), reach))] = rng.choice(
                    [0, 127, 255, rng.randrange(256)]
                )
            case 5:
                del content[start : rng.choice([end, None])]
    return bytes(content)


def use(path):
    particles = cryorient.read_particles(path, contrast="bright")
    cryorient.inspect(particles)
    with suppress(InputError):
        cryorient.score(particles, particles)
    with suppress(InputError):
        particles.save(path.with_stem("copy"), overwrite=True)
    return cryorient.reconstruct(particles, threads=1).map


@pytest.mark.parametrize("kind", ["3.1", "3.0", "ours", "our cs", "csg", "cs", "stack", "map"])
def test_damage_gives_a_result_or_a_refusal(kind, project):
    project.rows = project.rows[:3]
    project.optics = project.optics.assign(
        rlnImageSize=8, **{k: v for a in ABERRATIONS.values() for k, v in a.items()}
    )
    project.store_images(images=project.images[:3, :8, :8])
    victim = source = project.write(project.text_of_relion_3_0() if kind == "3.0" else None)
    read, reach, pack = use, 4000, bytes
    if kind == "cs":
        victim = source = write_cs(project.folder / "particles.cs", project.cryosparc_fields())
    elif kind in ("ours", "our cs", "csg"):
        given = cryorient.read_particles(
            write_cs(project.folder / "in.cs", project.cryosparc_fields())
        )
        source = project.folder / ("ours.star" if kind == "ours" else "ours.cs")
        given.with_symmetry(cryorient.point_group("C1")).save(source)
        victim = source = source.with_suffix(".csg") if kind == "csg" else source
    elif kind == "stack":
        victim, reach = project.folder / "stack.mrcs", 100
    elif kind == "map":
        use(source).save(victim := project.folder / "map.mrc.gz")
        source, read, reach, pack = victim, cryorient.read_map, 100, gzip.compress
    original, outcomes = victim.read_bytes(), set()
    for seed in range(ROUNDS):
        victim.write_bytes(pack(damage(original, random.Random(seed), reach)))
        try:
            density = read(source).density
        except InputError as error:
            outcomes.add("refused" if str(project.folder) in str(error) else f"{seed}: {error}")
        else:
            outcomes.add("read" if abs(density).max() < float("inf") else f"{seed}: not finite")
    assert outcomes == {"read", "refused"}
