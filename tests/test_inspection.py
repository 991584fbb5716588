"""`inspect` tells the truth about what can run."""

import json

import numpy as np
import pytest
import typer
from projects import ANGLES, Project

import cryorient
from cryorient.cli import app, run


def arguments(command, star, model, folder):
    """A command line that runs on sound particles."""
    if command == "score":
        return [star, star]
    if command == "add-entry":
        return [star, "--name", "mine", "--benchmark-dir", folder]
    first = [model] if command in ("predict", "refine", "distribution", "screen") else []
    suffix = {"reconstruct": ".mrc", "predict": ".star", "refine": ".star", "select": ".star"}
    return [*first, star, "-o", folder / f"{command}{suffix.get(command, '')}"]


def spoil(project, case):
    if case == "19 particles":
        project.rows = project.rows[:19]
    if case == "blank":
        project.store_images(images=0 * project.images)
    if case == "no poses":
        project.rows = project.rows.drop(columns=ANGLES)[:30]
    if case == "repeats":
        project.rows = project.rows.iloc[[*range(15), 0]]


@pytest.mark.parametrize("case", ["19 particles", "blank", "no poses", "repeats"])
def test_commands_run_just_where_inspect_says_so(case, project, model):
    spoil(project, case)
    star = project.write()
    for command, lack in cryorient.inspect(star).commands.items():
        line = [command, *arguments(command, star, model, project.folder)]
        assert (run(list(map(str, line))) == 0) == (lack is None), (command, lack)


def test_every_command_that_takes_particles_is_listed(project):
    commands = typer.main.get_command(app).commands
    options = {name: [option.name for option in found.params] for name, found in commands.items()}
    taking = {name for name in commands if "voltage_kv" in options[name]} - {"inspect"} | {"score"}
    assert taking == set(cryorient.inspect(project.write()).commands)


@pytest.mark.parametrize("case", ["noise", "small box"])
def test_classify_is_not_promised_where_it_refuses(case, entry, tmp_path):
    project = Project.from_entry(entry.folder, tmp_path, 400)
    noise = np.random.default_rng(0).standard_normal(project.images.shape, np.float32)
    project.store_images(images=noise if case == "noise" else project.images[:, 9:32, 9:32])
    project.optics = project.optics.drop(columns="rlnImageSize")
    assert cryorient.inspect(project.write()).commands["classify"]
    with pytest.raises(cryorient.InputError):
        cryorient.classify(project.write())


def test_the_group_and_the_outliers_are_shown(project, estimator, cli):
    project.images[5] *= 1000
    project.store_images()
    cryorient.predict(estimator, project.write(), project.folder / "poses.star")
    lines = dict(
        line.split("  ", 1) for line in cli("inspect", project.folder / "poses.star").splitlines()
    )
    assert lines["Point group"].strip() == "C2"
    assert lines["Outliers"].endswith(": 6@stack.mrcs")


def test_poses_are_present_only_if_they_can_be_scored(shared, cli):
    folder = shared / "data/metadata"
    spider = folder / "relion1x_spider_stack.star"
    for options, has_poses in (((), False), (("--pixel-size", 2), True)):
        found = json.loads(cli("inspect", spider, "--json", *options))
        assert found["has_poses"] == (found["commands"]["score"] is None) == has_poses
    assert cryorient.inspect(folder / "cryosparc2_t20s_J209_000_particles.cs").box == 256
