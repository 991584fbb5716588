"""STAR files as users have them, and as we write them."""

import numpy as np
import pyarrow as pa
import pytest
import starfile
from hypothesis import assume, given
from hypothesis import strategies as st
from projects import MICROSCOPE, ORIGINS, assert_same_map, block_text, map_of

import cryorient
from cryorient import InputError
from cryorient.io import star
from cryorient.io.star import Block, read_star, write_star

GENERAL = "# version 50001\ndata_general\n\n_rlnTomoSubTomosAre2DStacks 0\n"


def in_pixels(project):
    project.rows[["rlnOriginX", "rlnOriginY"]] = project.rows[ORIGINS] / project.pixel_size
    project.rows = project.rows.drop(columns=ORIGINS)
    return project.text()


def without_group_numbers(project):
    project.rows = project.rows.drop(columns="rlnOpticsGroup")
    return project.text()


SAME = {
    "RELION 3.0": lambda p: p.text_of_relion_3_0(),
    "RELION 3.0, named block": lambda p: p.text_of_relion_3_0("model_class_1"),
    "RELION 5": lambda p: GENERAL + p.text().replace("data_", "# version 50001\ndata_"),
    "optics last": lambda p: block_text("particles", p.rows) + block_text("optics", p.optics),
    "optics as pairs": lambda p: (
        "data_optics\n"
        + "".join(f"_{k} {v}\n" for k, v in p.optics.iloc[0].items())
        + block_text("particles", p.rows)
    ),
    "CRLF": lambda p: p.text().replace("\n", "\r\n"),
    "byte-order mark": lambda p: "\ufeff" + p.text().lstrip(),
    "tabs": lambda p: p.text().replace(" ", "\t \t").replace("\n", "\t\n\t"),
    "comments": lambda p: p.text().replace("\n", " # it's a remark\n# and a line\n"),
    "blank lines": lambda p: p.text().replace("\n", "\n  \n"),
    "no final newline": lambda p: p.text().rstrip(),
    "upper-case labels": lambda p: "\n".join(
        x.upper() if x.startswith(("_", "data_", "loop_")) else x for x in p.text().split("\n")
    ),
    "a first column like a block": lambda p: (
        block_text("optics", p.optics)
        + block_text(
            "particles",
            p.rows.assign(rlnMicrographName="data_2026/m#1.mrc")
            .set_index("rlnMicrographName")
            .reset_index(),
        )
    ),
    "origins in pixels": in_pixels,
    "no group numbers": without_group_numbers,
}


@pytest.mark.parametrize("dialect", SAME)
def test_dialects_give_the_same_map(dialect, project, clean_map, monkeypatch):
    monkeypatch.setattr(star, "ROWS_PER_PIECE", 50)
    monkeypatch.setattr(star, "CHARACTERS_PER_READ", 4000)
    assert_same_map(map_of(project.write(SAME[dialect](project))), clean_map)


def test_unknown_things_and_quoted_text_are_written_back_unchanged(project, estimator, clean_map):
    project.store_images("données brutes/a stack.mrcs")
    project.rows["rlnImageName"] = '"' + project.rows.rlnImageName + '"'
    project.rows["myNote"] = ['""', "'say \"hi\" now'", "007", "18446744073709551615"] * 30
    source = project.write(GENERAL + project.text() + "\ndata_mine\nloop_\n_x\n1.50\n")
    assert_same_map(map_of(source), clean_map)
    cryorient.predict(estimator, source, project.folder / "out.star")
    before, after = (
        {b.name: b for b in read_star(path)[0]} for path in (source, project.folder / "out.star")
    )
    assert all(before[name] == after[name] for name in ("general", "optics", "mine"))
    kept = [label for label in project.rows if not label.startswith(("rlnAngle", "rlnOrigin"))]
    assert before["particles"].table.select(kept) == after["particles"].table.select(kept)
    assert after["particles"].table.column_names[: project.rows.shape[1]] == list(project.rows)
    assert after["particles"].table["myNote"][:3].to_pylist() == ["", 'say "hi" now', "007"]


def test_origins_in_pixels_are_not_left_stale(project, estimator):
    cryorient.predict(
        estimator, project.write(project.text_of_relion_3_0()), project.folder / "out.star"
    )
    rows = starfile.read(project.folder / "out.star")["particles"]
    np.testing.assert_allclose(
        rows.rlnOriginX * project.pixel_size, rows.rlnOriginXAngst, atol=1e-4
    )
    assert set(MICROSCOPE) < set(rows)


def test_a_short_row_and_a_cut_file_are_refused_with_the_line(project):
    lines = project.text().splitlines()
    with pytest.raises(InputError, match=rf"particles\.star, line {len(lines)}: .* cut short"):
        cryorient.read_particles(project.write(project.text()[:-40]))
    lines[59] = lines[59].rpartition(" ")[0]
    with pytest.raises(InputError, match=r"particles\.star, line 60: 12 values for 13 labels"):
        cryorient.read_particles(project.write("\n".join(lines)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("_rlnImageName", "_rlnOther", "no table has an rlnImageName"),
        ("_rlnAngleRot", "_RLNANGLETILT", "is repeated"),
        ("000007@", "0@", "numbers from 1"),
        ("000007@", "seven@", "number@stack"),
        ("000007@", '"000007@', "never closed"),
        ("000007@", "121@", "holds 120 images, but image 121"),
        ("000007@", "", "no number@"),
        (" 2.7 ", " 2,7 ", "rlnSphericalAberration holds '2,7'"),
        (" 300 ", " 300000 ", "10 to 5000 kV"),
        (" 0.1 ", " 10 ", "rlnAmplitudeContrast must be 0 to 1"),
        (" 5 40 ", " 0 40 ", "pixel size must be"),
        (" 5 40 ", " 5 80 ", "rlnImageSize is 80"),
        (" 40 2\n", " 40 3\n", "is a tomography file"),
        ("\n1 opticsGroup1", "\n3 opticsGroup1", "optics group 1, which the optics table lacks"),
        ("_rlnRandomSubset", "_rlnTomoName", "is a tomography file"),
        ("_rlnRandomSubset", "_rlnHelicalTubeID", "is a helical file"),
        ("_rlnOriginYAngst", "_rlnOther", "no rlnOriginYAngst"),
        ("_rlnDefocusAngle", "_rlnOther", "no rlnDefocusAngle"),
    ],
)
def test_faults_are_refused_by_name(old, new, message, project, cli):
    assert old in project.text()
    line = cli.refuses(
        "reconstruct",
        project.write(project.text().replace(old, new)),
        "-o",
        project.folder / "m.mrc",
    )
    assert message in line
    assert "particles.star" in line


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xfe\x00", b"a,b\n1,2\n", b"data_\nloop_\n_rlnImageName\n"]
)
def test_other_files_are_refused(content, tmp_path, cli):
    (tmp_path / "x.star").write_bytes(content)
    assert "x.star" in cli.refuses("inspect", tmp_path / "x.star")


awkward = st.text(st.sampled_from("ab1 \t'\"#_;é\u00a0\u2028@"), max_size=6) | st.sampled_from(
    ["data_x", "loop_", "LOOP_"]
)


@given(
    st.integers(1, 4).flatmap(
        lambda n: st.lists(st.lists(awkward, min_size=n, max_size=n), min_size=1, max_size=5)
    ),
    st.booleans(),
)
def test_any_text_survives_a_round_trip(tmp_path, rows, is_loop):
    assume(
        not any(all(f"{q} " in v.replace("\t", " ") for q in "'\"") for row in rows for v in row)
    )
    columns = zip(*(rows if is_loop else rows[:1]), strict=True)
    block = Block(
        "b", pa.table({f"c{i}": list(values) for i, values in enumerate(columns)}), is_loop
    )
    write_star(tmp_path / "t.star", [block, block], ["a comment"])
    assert read_star(tmp_path / "t.star") == ([block, block], ["a comment", "version 30001"])


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=20))
def test_numbers_are_written_so_that_others_read_them(tmp_path, values):
    write_star(tmp_path / "t.star", [Block("b", pa.table({"x": values, "y": values}))])
    np.testing.assert_allclose(starfile.read(tmp_path / "t.star").x, values, atol=1e-6)


def test_text_that_star_cannot_hold_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be written"):
        write_star(tmp_path / "t.star", [Block("b", pa.table({"x": ["a\ndata_b"]}))])


def test_the_only_optics_group_serves_no_particle_of_another(tmp_path):
    path = tmp_path / "particles.star"
    optics = "data_optics\nloop_\n_rlnOpticsGroup\n_rlnVoltage\n1 300\n"
    path.write_text(optics + "data_particles\nloop_\n_rlnImageName\n_rlnOpticsGroup\n1@a.mrcs 2\n")
    with pytest.raises(cryorient.InputError, match="optics group 2"):
        cryorient.read_particles(path).metadata.numbers("rlnVoltage")
