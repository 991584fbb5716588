"""Experimental particles, and files that RELION and cryoSPARC wrote."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from conftest import skip_unless
from projects import correlation

import cryorient


def test_experimental_poses_by_the_referees_score(shared, relion, tmp_path, cli):
    def referee(script, *arguments):
        command = [sys.executable, "-B", shared / "referee" / script, *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    referee("make_case.py", "betagal", tmp_path)
    cli("train", tmp_path / "particles_0.star", "--symmetry", "D2", "-o", tmp_path / "model")
    cli("predict", tmp_path / "model", tmp_path / "blind_1.star", "-o", tmp_path / "poses.star")
    theirs = json.loads(
        referee("score.py", "poses", tmp_path / "particles_1.star", tmp_path / "poses.star", "D2")
    )
    assert theirs["within_5"] >= 0.96
    assert theirs["median"] <= 1
    assert theirs["mean"] <= 3.5
    ours = cryorient.score(tmp_path / "poses.star", tmp_path / "particles_1.star").to_dict()
    assert ours["mean_error_degrees"] == pytest.approx(theirs["mean"], abs=1e-3)

    # The same particles in their project's layout, in float16, from another folder.
    cli(
        "reconstruct",
        shared / "data/betagal/particles_posed.star",
        "--symmetry",
        "D2",
        "--halves",
        "-o",
        tmp_path / "map.mrc",
    )
    for half in (0, 1):
        maps = (
            cryorient.read_map(tmp_path / name).density
            for name in (f"map_half{half + 1}.mrc", f"relion_{half}.mrc")
        )
        assert correlation(*maps) > 0.999


@pytest.mark.parametrize(
    ("name", "count", "pixel_size", "groups", "has_poses"),
    [
        ("betagal_refine3d_it016_data.star", 4748, 1.244835, 1, True),
        ("cryosparc_J2_particles_exported.cs", 22, 1.345, 1, False),
        ("dna_tet_cryosparc_P12_J24.cs", 2019, 2.95, 1, True),
        ("empiar_10076_7.cs", 7, 1.31, 1, False),
        ("empiar_10076_7.star", 7, 1.31, 1, False),
        ("cryosparc2_t20s_J209_000_particles.cs", 11764, 1.0273, 1, True),
        ("manifoldem_ryr1_spreadsheet.star", 14491, 12.55, 1, True),
        ("relion31.6opticsgroups.star", 139, 1.24, 6, True),
        ("relion5.star", 17, 0.89, 1, True),
        ("sample_particles_relion30.star", 17, 1.338, 2, True),
    ],
)
def test_real_tables_load(name, count, pixel_size, groups, has_poses, shared, cli):
    found = json.loads(cli("inspect", shared / "data/metadata" / name, "--json"))
    assert (found["particles"], len(found["optics_groups"]), found["has_poses"]) == (
        count,
        groups,
        has_poses,
    )
    assert found["pixel_size_angstrom"] == pytest.approx(pixel_size, abs=1e-3)
    assert found["problems"] == []
    assert bool(found["bad_stacks"]) != name.startswith("empiar")


def test_a_table_states_its_box_when_its_stacks_are_elsewhere(shared):
    assert (
        cryorient.inspect(shared / "data/metadata/cryosparc2_t20s_J209_000_particles.cs").box == 256
    )


def test_a_real_compressed_table(shared):
    skip_unless(find_spec("cryosparc"), "needs cryosparc-tools")
    particles = cryorient.read_particles(shared / "data/metadata/compressed_200.cs")
    assert len(particles.poses) == 200
    assert particles.ctf.is_usable().all()


def test_origins_in_pixels_are_poses_once_there_is_a_pixel_size(shared):
    path = shared / "data/metadata/relion1x_spider_stack.star"
    assert "has no pixel size" in cryorient.read_particles(path).why_no_poses
    for pixel_size in (None, 2.0):
        found = cryorient.inspect(cryorient.read_particles(path, pixel_size_angstrom=pixel_size))
        assert found.has_poses == (found.commands["score"] is None) == bool(pixel_size)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("warp_subtomo_windows_paths.star", ["tomography"]),
        ("cistem_template_matches.star", ["cisTEM", "export"]),
        ("xmipp_particles.xmd", ["Xmipp", "export particles"]),
        ("cryosparc2_t20s_J209_particles.csg", ["needs", "cryosparc_P9_J209_005_particles.cs"]),
    ],
)
def test_real_files_that_cannot_be_used_say_what_to_do(name, words, shared, cli):
    line = cli.refuses("inspect", shared / "data/metadata" / name)
    assert all(word in line.partition(name)[2] for word in words)


def test_the_cs_and_the_star_of_one_set_agree(shared):
    cs, star = (
        next(cryorient.read_particles(shared / f"data/metadata/empiar_10076_7.{s}").batches())
        for s in ("cs", "star")
    )
    np.testing.assert_array_equal(cs.images, star.images)
    frequencies = np.random.default_rng(0).uniform(-0.25, 0.25, (2, 100))
    np.testing.assert_allclose(
        cs.ctf.evaluate(frequencies), star.ctf.evaluate(frequencies), atol=1e-3
    )


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("models/1aew.pdb.gz", ["--symmetry", "O"]),
        ("models/8wg7.cif.gz", []),
        ("maps/emd_1080.mrc", []),
        ("maps/ribosome70s_65.mrc", ["--pixel-size", 5]),
    ],
)
def test_simulation_from_maps_and_models(source, options, shared, tmp_path, cli):
    cli(
        "simulate",
        shared / "data" / source,
        "-o",
        tmp_path,
        "--box",
        64,
        "--particles",
        400,
        "--snr",
        1,
        *options,
    )
    made = cryorient.reconstruct(tmp_path / "particles_0.star").map
    assert cryorient.fsc(made, tmp_path / "truth.mrc").correlation > 0.9
    assert cryorient.inspect(tmp_path / "particles_0.star").contrast == "bright"


def test_a_box_or_symmetry_that_does_not_suit_the_source_is_refused(shared, tmp_path, cli):
    small = ["--box", 32, "--pixel-size", 1, "-o", tmp_path / "x"]
    assert "does not fit" in cli.refuses("simulate", shared / "data/models/1aew.pdb.gz", *small)
    line = cli.refuses(
        "simulate",
        shared / "data/models/1aew.pdb.gz",
        "--symmetry",
        "I",
        "--box",
        48,
        "-o",
        tmp_path / "x",
    )
    assert "does not have symmetry I" in line
    assert not (tmp_path / "x").exists()
