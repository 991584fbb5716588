"""What a table records, how that survives other tools, and what counts as poses."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import starfile
from hypothesis import given
from hypothesis import strategies as st
from projects import ANGLES, Project, assert_same_map, map_of, write_stack

import cryorient
from cryorient import InputError, LikelihoodEstimator, Poses, point_group, read_particles


@pytest.fixture
def predicted(project, estimator):
    """The path of a C2 prediction, in a folder with no stack."""
    cryorient.predict(estimator, project.write(), project.folder / "out/poses.star")
    return project.folder / "out/poses.star"


@pytest.fixture
def elsewhere(project, tmp_path_factory):
    """A folder that holds another data set's stack of the same name."""
    folder = tmp_path_factory.mktemp("elsewhere")
    write_stack(folder / "stack.mrcs", project.images[::-1])
    return folder


def edit(source, target, change=lambda rows: rows):
    tables = starfile.read(source)
    starfile.write(tables | {"particles": change(tables["particles"])}, target)
    return target


def test_every_command_defaults_to_the_recorded_group(predicted, project, cli, monkeypatch):
    monkeypatch.chdir(project.folder)
    assert read_particles(predicted).poses.symmetry.name == "C2"
    assert_same_map(cryorient.reconstruct(predicted).map.density, map_of(predicted, symmetry="C2"))
    assert cryorient.train(predicted).to_dict()["symmetry"] == "C2"
    for pair in ((predicted, project.write()), (project.write(), predicted)):
        errors = json.loads(cli("score", *pair, "--json"))
        assert errors["symmetry"] == "C2"
        assert errors["within_5_degrees"] > 0.97
    entry = cryorient.add_entry(predicted, "mine", "entries")
    assert cryorient.read_entry(entry).symmetry.name == "C2"
    assert cryorient.read_entry(entry).halves[0].stacks.root == entry.absolute()
    with pytest.raises(InputError, match="records no point group"):
        cryorient.add_entry(project.write(), "unknown", "entries")


@pytest.mark.parametrize("tool", ["starfile", "select", "split", "combine", "refine"])
def test_what_is_recorded_survives_other_tools(tool, predicted, project, entry, elsewhere, relion):
    result = elsewhere / "result.star"
    handler = ["star_handler", "--o", result, "--i"]
    if tool == "starfile":
        edit(predicted, result, lambda rows: rows[rows.cryorientParticleScore > 0][5:])
    elif tool == "select":
        relion(
            elsewhere, *handler, predicted, "--select", "rlnParticleFigureOfMerit", "--minval", 0.5
        )
    elif tool == "split":
        relion(elsewhere, *handler, predicted, "--split", "--nr_split", 2)
        result = result.with_stem("result_split2")
    elif tool == "combine":
        parts = [elsewhere / f"{number}.star" for number in (0, 1)]
        for number, part in enumerate(parts):
            read_particles(predicted)[number::2].save(part)
        relion(elsewhere, *handler, " ".join(map(str, parts)), "--combine")
    else:
        options = "--iter 1 --sym C2 --healpix_order 0 --oversampling 0 --particle_diameter 150"
        files = ["--i", predicted, "--ref", entry.folder / "truth.mrc", "--o", elsewhere / "run"]
        relion(project.folder, "refine", *files, *options.split())
        result = elsewhere / "run_it001_data.star"
    before, after = read_particles(predicted), read_particles(result)
    assert after.point_group(None).name == "C2"
    assert after.aligned_resolution_angstrom == before.aligned_resolution_angstrom > 0
    np.testing.assert_array_equal(
        after.read([0]).images[0], project.images[after.names.number[0] - 1]
    )


@pytest.mark.parametrize("tool", ["starfile", "relion", "starfile, with a table of no root"])
def test_merged_tables_keep_their_own_stacks(tool, project, elsewhere, relion):
    other = elsewhere / "particles.star"
    other.write_text(project.text())
    parts = [project.folder / f"out/{number}.star" for number in (0, 1)]
    for source, part in zip((project.write(), other), parts, strict=True):
        read_particles(source)[:3].save(part)
    merged = elsewhere / "merged.star"
    if tool == "relion":
        relion(
            elsewhere, "star_handler", "--combine", "--i", f"{parts[0]} {parts[1]}", "--o", merged
        )
    else:
        more = starfile.read(parts[1] if tool == "starfile" else other)["particles"][:3]
        edit(parts[0], merged, lambda rows: pd.concat([rows, more]))
    read_particles(merged).save(project.folder / "again.star")
    expected = np.concatenate([project.images[:3], project.images[::-1][:3]])
    for table in (merged, project.folder / "again.star"):
        np.testing.assert_array_equal(read_particles(table).read(np.arange(6)).images, expected)


def test_merged_groups_need_one_to_be_stated(predicted, cli):
    def merged(*groups):
        path = predicted.with_stem("merged")
        return edit(predicted, path, lambda rows: rows.assign(cryorientSymmetry=[*groups] * 60))

    output = predicted.with_name("map.mrc")
    assert "C2 and D2" in cli.refuses("reconstruct", merged("C2", "D2"), "-o", output)
    cli("reconstruct", merged("C2", "D2"), "-o", output, "--symmetry", "C2")
    assert read_particles(merged("I", "i2")).point_group(None).name == "I"
    assert read_particles(merged("C2", None)).point_group(None).name == "C2"


def test_a_table_or_its_project_may_move(predicted, project, elsewhere, tmp_path_factory):
    def folder_of_stacks(table):
        return read_particles(table).stacks.root

    apart = tmp_path_factory.mktemp("apart")
    assert folder_of_stacks(shutil.copy(predicted, apart)) == project.folder
    (elsewhere / "out").mkdir()
    with pytest.raises(InputError, match=f"has been moved.*pass .*{project.folder}"):
        folder_of_stacks(shutil.copy(predicted, elsewhere / "out"))
    copy = shutil.copytree(project.folder, apart / "copy")
    assert folder_of_stacks(copy / "out/poses.star") == copy
    (project.folder / "stack.mrcs").unlink()
    assert folder_of_stacks(copy / "out/poses.star") == copy


def test_a_folder_of_any_name_survives_starfile(entry, tmp_path):
    project = Project.from_entry(entry.folder, tmp_path / 'grid #2, Zoë\'s "best" 5%', 3)
    read_particles(project.write()).save(tmp_path / "ours.star")
    edited = edit(tmp_path / "ours.star", tmp_path / "edited.star")
    assert read_particles(edited).stacks.root == project.folder


def test_a_table_of_version_0_2_finds_its_stacks(project, clean_map, elsewhere):
    start = json.dumps(f"../{project.folder.name}")
    (elsewhere / "old.star").write_text(f"# Image paths start at {start}\n{project.text()}")
    assert_same_map(map_of(elsewhere / "old.star"), clean_map)


def test_new_poses_drop_what_described_the_old(predicted, project):
    extra = {"rlnAnglePsiPrior": 10.0, "cryorientClassProbability": 0.5, "rlnClassNumber": 2}
    old = read_particles(edit(predicted, predicted, lambda rows: rows.assign(**extra)))
    new = old.with_poses(Poses(project.rotations.as_matrix(), np.zeros((120, 2))))
    assert set(new.table.column_names) == {*project.rows.columns, "rlnClassNumber"}
    assert (new.poses.confidence, new.poses.particle_scores) == (None, None)
    assert (new.poses.aligned_resolution_angstrom, new.poses.symmetry) == (None, None)
    np.testing.assert_allclose(new.poses.rotations, project.rotations.as_matrix(), atol=1e-9)


@pytest.mark.parametrize(
    ("count", "angles", "cause"),
    [
        (120, {"rlnAnglePsi": -999.0}, "rlnAnglePsi is the placeholder -999"),
        (120, {"rlnAngleTilt": [999.0, 40, 50] * 40}, "placeholder 999 for 40 of 120"),
        (60, {"rlnAngleRot": 0.0, "rlnAngleTilt": 0.0}, "2D classification"),
        (2, {"rlnAngleTilt": [0.000001, 180]}, "2D classification"),
        (120, dict.fromkeys(ANGLES, 0.0), "every angle is 0"),
    ],
)
def test_angles_that_are_no_poses(count, angles, cause, project, estimator, cli):
    project.rows = project.rows[:count].assign(**angles)
    star = project.write()
    assert not cryorient.inspect(star).has_poses
    assert cause in cli.refuses("reconstruct", star, "-o", project.folder / "map.mrc")
    assert cause in cli.refuses("score", star, star)
    if count > 20:
        assert cryorient.predict(estimator, star).has_poses


def test_a_title_row_is_skipped_but_a_lost_block_name_is_refused(project, clean_map):
    assert_same_map(map_of(project.write("Grid 3\tTuesday\n\t\t\n" + project.text())), clean_map)
    with pytest.raises(InputError, match="line 4: a table starts before"):
        read_particles(project.write(project.text().replace("data_optics", "")))


def test_class_averages_have_the_optics_of_the_data(project):
    project.add_group(slice(30, None), rlnVoltage=200, rlnSphericalAberration=1.4)
    cryorient.classify(project.write(), project.folder / "classes", method="kmeans", classes=2)
    optics = starfile.read(project.folder / "classes/classes.star")["optics"]
    assert (optics.rlnVoltage[0], optics.rlnSphericalAberration[0]) == (200, 1.4)


def test_an_estimator_is_trained_in_the_stated_group(entry, project):
    star, given = project.write(), LikelihoodEstimator()
    found = cryorient.train(star, method=given, symmetry="C2", box=32).to_dict()
    assert (found["symmetry"], found["box"], given.symmetry) == ("C2", 32, None)
    assert cryorient.train(star, method=LikelihoodEstimator("C2")).to_dict()["symmetry"] == "C2"
    with pytest.raises(InputError, match=r"made for symmetry C2.*D2"):
        cryorient.train(star, method=LikelihoodEstimator("C2"), symmetry="D2")

    class Own:
        def fit(self, particles):
            self.group = particles.poses.symmetry
            return self

        def predict(self, particles):
            return particles.poses

    assert cryorient.train(star, method=Own(), symmetry="C2").group == point_group("C2")


def test_a_function_that_finds_no_origins_has_no_shift_error(entry, estimator, tmp_path):
    def nearest_neighbour(training):
        known = next(training.batches(len(training)))
        templates = known.images.reshape(len(training), -1)
        return lambda new: known.rotations[(new.reshape(len(new), -1) @ templates.T).argmax(axis=1)]

    metrics = cryorient.benchmark(entry, tmp_path, method=nearest_neighbour, box=16).to_dict()
    assert metrics["shiftsRMSE"] is None
    table, truth = read_particles(tmp_path / "predictions_1.star"), entry.halves[1]
    assert table.poses.symmetry.name == "C2"
    assert cryorient.score(table, truth).to_dict()["shift_rmse_angstrom"] is None
    refined = cryorient.refine(estimator, table[:40])
    assert cryorient.score(refined, truth[:40]).to_dict()["shift_rmse_angstrom"] > 0


def test_select_cuts_on_classes_and_any_column(predicted, project, cli):
    edit(predicted, predicted, lambda rows: rows.assign(rlnClassNumber=np.arange(120) % 8 + 1))
    rows, output = starfile.read(predicted)["particles"], project.folder / "deep/er/kept.star"
    score, psi = rows.cryorientParticleScore, rows.rlnAnglePsi
    bounds = ["--min", "cryorientParticleScore", score.median(), "--max", "_rlnanglepsi", 100]
    bounds += ["--min", "rlnAnglePsi", -90, "--min", "rlnAnglePsi", -170]
    text = cli("select", predicted, "-o", output, "--classes", "1, 4-7", *bounds)
    wanted = rows.rlnClassNumber.isin([1, 4, 5, 6, 7]) & (score >= score.median())
    wanted = rows[wanted & psi.between(-90, 100)].reset_index(drop=True)
    assert f"{len(wanted)} of 120" in text
    pd.testing.assert_frame_equal(starfile.read(output)["particles"], wanted, check_like=True)
    assert read_particles(output).stacks.root == project.folder

    for options, message in (
        (["--classes", "7-4"], "rising ranges"),
        (["--classes", "1,x"], "rising ranges"),
        (["--classes", "9"], "only in 1, 2, 3"),
        (["--min", "score", 1], "cryorientParticleScore"),
        (["--min", "rlnImageName", 1], "not a number"),
        (["--max", "rlnVoltage", 200], "no particles"),
    ):
        assert message in cli.refuses("select", predicted, "-o", output.with_stem("no"), *options)
    assert "is an input" in cli.refuses("select", predicted, "-o", predicted, "--overwrite")


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30))
def test_select_keeps_the_first_row_of_each_molecule(project, images):
    rows = project.rows.iloc[images].assign(row=range(len(images)))
    twice = Project(project.folder, project.optics, rows, project.images).write()
    kept = cryorient.select(twice, duplicates=False).metadata.numbers("row")
    assert kept.tolist() == sorted(map(images.index, set(images)))


def test_select_needs_no_stacks(project, cli):
    project.rows = pd.concat([project.rows] * 2)
    (project.folder / "stack.mrcs").unlink()
    output = project.folder / "once.star"
    assert "120 of 240" in cli("select", project.write(), "--no-duplicates", "-o", output)
