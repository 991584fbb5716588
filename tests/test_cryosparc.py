import os
import shutil
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
import starfile
import yaml
from conftest import skip_unless
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from projects import ANGLES, ORIGINS, assert_same_map, correlation, map_of, write_cs
from scipy.spatial.transform import Rotation

import cryorient
from cryorient import InputError


@pytest.fixture(scope="module")
def csparc2star():
    """Convert a `.cs` with pyem, and return the particle table."""
    program = shutil.which("csparc2star.py")
    skip_unless(program, "needs conda-forge's pyem on PATH")

    def convert(path, *options):
        star = path.with_name("pyem.star")
        plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([program, path, star, *options], check=True, env=plain)
        return starfile.read(star)["particles"]

    return convert


@pytest.fixture(scope="module")
def dataset():
    """cryoSPARC's own `Dataset` class."""
    skip_unless(find_spec("cryosparc"), "needs cryosparc-tools")
    from cryosparc.dataset import Dataset

    return Dataset


def locations(count=120):
    """Picks in micrographs 5,000 pixels wide and 3,000 high."""
    return {
        "location/micrograph_path": np.array([f"J2/{row // 10}.mrc" for row in range(count)], "S"),
        "location/micrograph_shape": np.tile(np.uint32([3000, 5000]), (count, 1)),
        "location/center_x_frac": np.float32(np.arange(count) % 10 / 10 + 0.05),
        "location/center_y_frac": np.full(count, 0.25, np.float32),
    }


def only(fields, *prefixes):
    return {name: values for name, values in fields.items() if name.startswith(("uid", *prefixes))}


def test_a_binned_job_with_a_shuffled_passthrough_file(project, clean_map):
    fields = project.cryosparc_fields(binning=2)
    main = write_cs(project.folder / "J5_particles.cs", only(fields, "alignments3D"))
    with pytest.raises(InputError, match="passthrough="):
        cryorient.read_particles(main)
    stale = fields | {"alignments3D/pose": 0 * fields["alignments3D/pose"]}
    write_cs(
        project.folder / "J5_passthrough_particles.cs",
        stale,
        np.random.default_rng(0).permutation(120),
    )
    write_cs(
        project.folder / "J5_passthrough_micrographs.cs", {"uid": np.arange(3, dtype=np.uint64)}
    )
    assert_same_map(map_of(main), clean_map)


def test_an_ambiguous_or_incomplete_passthrough_is_refused(project, clean_map):
    fields = project.cryosparc_fields()
    main = write_cs(project.folder / "particles.cs", only(fields, "alignments3D"))
    right = write_cs(project.folder / "a_passthrough.cs", fields)
    write_cs(project.folder / "b_passthrough.cs", fields | {"ctf/df1_A": 2 * fields["ctf/df1_A"]})
    with pytest.raises(InputError, match="several files fit"):
        cryorient.read_particles(main)
    assert_same_map(map_of(cryorient.read_particles(main, passthrough=right)), clean_map)
    with pytest.raises(InputError, match="lacks 3 of the uids"):
        cryorient.read_particles(
            main, passthrough=write_cs(project.folder / "few.cs", fields, slice(3, None))
        )


def with_classes(fields, layout, turned):
    """A job of two classes, in which odd rows are likelier in the second."""
    best = np.arange(120) % 2
    poses = fields.pop("alignments3D/pose")
    other = Rotation.from_euler("x", 70 * turned, degrees=True) * Rotation.from_rotvec(poses)
    parts = {
        "class_posterior": np.float32([[0.8, 0.2], [0.3, 0.7]])[best],
        "pose": np.stack([poses, other.as_rotvec() if turned else poses], axis=1),
        "shift": np.stack([fields.pop("alignments3D/shift")] * 2, axis=1),
        "class": np.tile(np.uint32([0, 1]), (120, 1)),
    }
    del fields["alignments3D/psize_A"]
    for part, values in parts.items():
        if layout == "multi":
            fields[f"alignments3D_multi/{part}"] = values
        elif layout == "by class":
            fields |= {f"alignments_class_{n}/{part}": values[:, n] for n in (1, 0)}
        else:
            fields[f"alignments3D/{part}"] = values[np.arange(120), best]
    return fields


@pytest.mark.parametrize("layout", ["by class", "multi", "likeliest only"])
def test_classes_in_their_own_frames_are_never_merged(layout, project, estimator, cli):
    source = write_cs(project.folder / "p.cs", with_classes(project.cryosparc_fields(), layout, 1))
    particles = cryorient.read_particles(source)
    assert particles.metadata.numbers("rlnClassNumber").tolist() == [1, 2] * 60
    particles.save(project.folder / "all.star")
    particles.save(project.folder / "all.cs")
    for table in (source, project.folder / "all.star", project.folder / "all.cs"):
        for command in ("reconstruct", "train"):
            line = cli.refuses(command, table, "-o", project.folder / "no.mrc")
            assert "cryorient select --classes" in line

    expected = map_of(cryorient.read_particles(project.write())[::2])
    for name in ("first.star", "first.cs"):
        cli("select", source, "--classes", 1, "-o", project.folder / name)
        assert_same_map(map_of(project.folder / name), expected)
    second = cryorient.select(source, classes=[2]).poses.rotations
    turned = Rotation.from_euler("x", 70, degrees=True) * project.rotations[1::2]
    np.testing.assert_allclose(second, turned.as_matrix(), atol=1e-5)

    cryorient.predict(estimator, source, project.folder / "new.cs")  # now all in one frame
    errors = cryorient.score(project.folder / "new.cs", project.write()).to_dict()
    assert errors["within_5_degrees"] > 0.97
    assert cryorient.read_particles(project.folder / "new.cs").has_poses


def test_classes_in_one_frame_make_one_map(project, clean_map):
    source = write_cs(project.folder / "p.cs", with_classes(project.cryosparc_fields(), "multi", 0))
    assert_same_map(map_of(source), clean_map)
    assert len(cryorient.select(source, classes="2")) == 60
    project.rows["rlnClassNumber"] = [1, 2, 3] * 40
    assert_same_map(map_of(project.write()), clean_map)
    project.rows["cryorientClassFrame"] = [1, 2] * 60  # from before RELION's classification
    assert_same_map(map_of(project.write()), clean_map)


def test_the_pose_is_that_of_pyem(project):
    fields = project.cryosparc_fields()
    fields["alignments3D/pose"][0] = (0.3, -0.5, 1.1)
    angles = cryorient.read_particles(write_cs(project.folder / "p.cs", fields)).angles_degrees()
    np.testing.assert_allclose(angles[0], (-116.657, 31.695, -178.585), atol=1e-3)


def test_groups_half_sets_and_beam_tilt(project):
    fields = project.cryosparc_fields()
    fields["ctf/exp_group_id"] = np.array([0, 22] * 60, np.uint32)
    fields["alignments3D/split"] = np.array([0, 0, 1] * 40, np.uint32)
    fields["ctf/tilt_A"] = np.tile(np.float32([27000, 0]), (120, 1))
    particles = cryorient.read_particles(write_cs(project.folder / "p.cs", fields))
    assert particles.metadata.group_numbers("rlnOpticsGroup").tolist() == [1, 23]
    np.testing.assert_array_equal(particles.halves(), fields["alignments3D/split"])
    np.testing.assert_allclose(particles.metadata.numbers("rlnBeamTiltX"), 1, rtol=1e-4)


def test_poses_go_back_by_uid(project, model, cli):
    fields = only(project.cryosparc_fields(), "blob", "ctf")
    source, output = write_cs(project.folder / "in.cs", fields), project.folder / "out.cs"
    cli("predict", model, source, "-o", output)
    records = np.load(output)
    for name, values in fields.items():
        np.testing.assert_array_equal(records[name], values)
    errors = cryorient.score(output, project.write(), symmetry="C2").to_dict()
    assert errors["within_5_degrees"] > 0.97
    assert errors["median_shift_error_angstrom"] < 0.7
    assert cryorient.read_particles(output).poses.aligned_resolution_angstrom >= 10
    assert "uid" in cli.refuses("predict", model, project.write(), "-o", project.folder / "no.cs")


@pytest.mark.parametrize("earlier", ["no poses", "other poses", "classes"])
def test_pyem_converts_the_output_to_our_poses(earlier, project, estimator, csparc2star):
    fields = project.cryosparc_fields(binning=2) | locations()
    fields["blob/shape"] = np.full((120, 2), 40, np.uint32)
    fields["ctf/exp_group_id"] = np.zeros(120, np.uint32)
    fields["alignments3D/pose"] = fields["alignments3D/pose"][::-1]
    if earlier == "no poses":
        fields = only(fields, "blob", "ctf", "location")
    elif earlier == "classes":
        fields = with_classes(fields, "by class", 1)
    output = project.folder / "out.cs"
    ours = cryorient.predict(estimator, write_cs(project.folder / "in.cs", fields), output)
    theirs = csparc2star(output, "--inverty")  # which stops it from inverting y
    rotations = Rotation.from_euler("ZYZ", theirs[ANGLES].to_numpy(copy=True), degrees=True)
    np.testing.assert_allclose(rotations.as_matrix(), ours.poses.rotations, atol=1e-4)
    np.testing.assert_allclose(theirs[ORIGINS], ours.poses.origins_angstrom, atol=1e-4)
    for label in ("rlnCoordinateX", "rlnCoordinateY"):
        np.testing.assert_array_equal(theirs[label], ours.metadata.numbers(label))


def test_the_output_has_the_slot_and_group_of_a_real_job(project, estimator, shared, dataset):
    source = write_cs(project.folder / "in.cs", only(project.cryosparc_fields(), "blob", "ctf"))
    output = project.folder / "results" / "out.cs"
    ours = cryorient.predict(estimator, source, output)
    loaded = dataset.load(output)
    real = dataset.load(shared / "data/metadata/cryosparc2_t20s_J209_000_particles.cs")
    slot, real_slot = (set(d.filter_prefix("alignments3D").descr()) for d in (loaded.copy(), real))
    assert slot == real_slot
    rotations = Rotation.from_rotvec(np.array(loaded["alignments3D/pose"])).as_matrix()
    np.testing.assert_allclose(rotations, ours.poses.rotations, atol=1e-5)

    group = yaml.safe_load(output.with_suffix(".csg").read_text())
    model = yaml.safe_load(
        (shared / "data/metadata/cryosparc2_t20s_J209_particles.csg").read_text()
    )
    assert (group.keys(), group["group"].keys()) == (model.keys(), model["group"].keys())
    assert group["results"] == {
        name: model["results"][name] | {"metafile": ">out.cs", "num_items": 120}
        for name in ("blob", "ctf", "alignments3D")
    }


@pytest.mark.parametrize("suffix", [".cs", ".csg"])
def test_a_cs_keeps_what_the_poses_were_found_with(suffix, project, estimator, tmp_path_factory):
    output = tmp_path_factory.mktemp("elsewhere") / "out.cs"
    source = write_cs(project.folder / "in.cs", project.cryosparc_fields())
    ours = cryorient.predict(estimator, source, output)
    back = cryorient.read_particles(output.with_suffix(suffix))
    assert (back.point_group(None).name, back.stacks.root) == ("C2", project.folder)
    assert back.aligned_resolution_angstrom == pytest.approx(ours.aligned_resolution_angstrom)
    back.with_poses(cryorient.Poses(back.poses.rotations, np.ones((120, 2)))).save(
        output.with_stem("plain")
    )
    plain = cryorient.read_particles(output.with_stem("plain")).poses
    assert (plain.symmetry, plain.confidence, plain.aligned_resolution_angstrom) == (None,) * 3


def test_a_result_group_names_the_file_of_each_slot(project, clean_map, cli):
    fields = project.cryosparc_fields()
    stale = {"ctf/df1_A": 2 * fields["ctf/df1_A"], "alignments3D/pose": 0 * fields["ctf/df1_A"]}
    write_cs(project.folder / "old.cs", fields | stale, slice(None, None, -1))
    sources = {"blob": "old.cs", "ctf": "new.cs", "alignments3D": "new.cs"}
    results = {slot: {"metafile": f">{name}"} for slot, name in sources.items()}
    group = project.write(yaml.safe_dump({"results": results}), "particles.csg")
    assert "needs " + str(project.folder / "new.cs") in cli.refuses("inspect", group)
    write_cs(project.folder / "new.cs", only(fields, "ctf", "alignments3D"))
    assert_same_map(map_of(group), clean_map)
    for text in ("", "results: [1]", "{", "results: !!python/name:os.getcwd"):
        assert "damaged" in cli.refuses("inspect", project.write(text, "bad.csg"))


def test_a_compressed_table(project, clean_map, dataset, cli):
    plain, packed = project.folder / "plain.cs", project.folder / "packed.cs"
    dataset.load(write_cs(plain, project.cryosparc_fields())).save(packed, format=2)
    content = packed.read_bytes()
    assert content.startswith(b"\x95CSDAT")
    assert_same_map(map_of(packed), clean_map)
    for length in (100, len(content) // 2, content.index(b">stack")):
        packed.write_bytes(content[:length])
        assert "damaged" in cli.refuses("inspect", packed)


def test_anisotropic_magnification_is_the_inverse_of_relions(project, relion_map):
    matrix = np.array([[1.04, 0.03], [0.03, 0.97]])
    fields, plain = project.cryosparc_fields(), map_of(project.write())
    fields["ctf/anisomag"] = np.tile(
        np.float32(np.linalg.inv(matrix) - np.eye(2)).ravel(), (120, 1)
    )
    project.optics[[f"rlnMagMat{i}{j}" for i in "01" for j in "01"]] = matrix.ravel()
    source = write_cs(project.folder / "p.cs", fields)
    assert_same_map(map_of(source), map_of(project.write()), 0.01)
    cryorient.read_particles(source).save(project.folder / "converted.star")
    theirs = relion_map(project.folder / "converted.star", "--ctf")
    assert_same_map(theirs, relion_map(project.write(), "--ctf"), 0.01)
    assert correlation(plain, theirs) < 0.98


def test_pixel_sizes_merged_as_in_cryosparc_tools_notebook(project, clean_map, estimator):
    fields, stated = project.cryosparc_fields(), np.float32(0.75 * project.pixel_size)
    fields["ctf/anisomag"] = np.zeros((120, 4), np.float32)
    fields["ctf/anisomag"][::2] = np.eye(2).ravel() * (project.pixel_size / stated - 1)
    fields["blob/psize_A"][::2] = fields["alignments3D/psize_A"][::2] = stated
    source = write_cs(project.folder / "p.cs", fields)
    assert_same_map(map_of(source), clean_map, 0.01)
    cryorient.predict(estimator, source, project.folder / "out.cs")
    written = np.load(project.folder / "out.cs")
    np.testing.assert_allclose(written["alignments3D/psize_A"], fields["blob/psize_A"], rtol=1e-6)
    assert np.median(np.abs(written["alignments3D/shift"] - fields["alignments3D/shift"])) < 0.1


def test_the_shift_of_the_ctf_is_not_counted_twice(project, estimator):
    fields = project.cryosparc_fields() | {"ctf/shift_A": np.full((120, 2), 3, np.float32)}
    source = write_cs(project.folder / "p.cs", fields)
    cryorient.predict(estimator, source, project.folder / "predicted.cs")
    assert not np.load(project.folder / "predicted.cs")["ctf/shift_A"].any()
    cryorient.select(source, project.folder / "copy.cs")
    copy = np.load(project.folder / "copy.cs")
    for name in ("ctf/shift_A", "alignments3D/shift", "alignments3D/pose"):
        np.testing.assert_allclose(copy[name], fields[name], rtol=1e-6)


@pytest.mark.parametrize("split", [[0], [1], [0, 1]])
def test_relion_refines_a_converted_table(split, project, entry, relion):
    fields = project.cryosparc_fields() | {"alignments3D/split": np.resize(np.uint32(split), 120)}
    write_cs(project.folder / "J3_passthrough.cs", only(fields, "uid") | locations())
    source = write_cs(project.folder / "J3.cs", fields, slice(20))
    cryorient.select(source, project.folder / "p.star")
    rows = starfile.read(project.folder / "p.star")["particles"]
    assert rows.rlnCoordinateX.tolist() == list(range(250, 5000, 500)) * 2
    assert set(rows.rlnCoordinateY) == {750}
    assert list(rows.get("rlnRandomSubset", [])) == ([1, 2] * 10 if len(split) == 2 else [])
    options = "--iter 1 --healpix_order 0 --oversampling 0 --particle_diameter 150 --i p.star"
    relion(
        project.folder,
        "refine",
        "--ref",
        entry.folder / "truth.mrc",
        "--o",
        "./r",
        *options.split(),
    )


def test_passthrough_files_of_other_particles_are_ignored(project, clean_map):
    fields = project.cryosparc_fields()
    main = write_cs(project.folder / "J5_particles.cs", only(fields, "alignments3D", "blob"))
    write_cs(project.folder / "J5_passthrough_particles_class_1.cs", fields, slice(0))
    (project.folder / "J4_passthrough.cs").touch()
    right = write_cs(project.folder / "J5_passthrough_particles_class_0.cs", fields)
    assert_same_map(map_of(main), clean_map)
    (project.folder / "J3_passthrough.cs").write_bytes(right.read_bytes()[:-9])
    assert_same_map(map_of(main), clean_map)
    right.unlink()  # now the damaged file may be the one with the CTFs
    with pytest.raises(InputError, match=r"J3_passthrough.cs.*damaged"):
        cryorient.read_particles(main)


@given(
    arrays(np.uint64, 5, unique=True),
    arrays(np.float32, (5, 5), elements=st.floats(-1.5, 1.5, width=32)),
    st.sampled_from([".cs", ".star"]),
)
def test_tables_survive_a_round_trip(project, uids, numbers, suffix):
    fields = {name: values[:5] for name, values in project.cryosparc_fields(binning=3).items()}
    fields |= {
        "uid": uids,
        "alignments3D/pose": numbers[:, :3],
        "alignments3D/shift": numbers[:, 3:],
    }
    numbers[0, 0] = 1  # with every view along z, they would be no 3D poses
    before = cryorient.read_particles(write_cs(project.folder / "in.cs", fields))
    before[::-1].save(project.folder / f"out{suffix}", overwrite=True)
    after = cryorient.read_particles(project.folder / f"out{suffix}")[::-1]
    assert list(map(int, after.table["cryosparcUid"].to_pylist())) == uids.tolist()
    np.testing.assert_allclose(after.poses.rotations, before.poses.rotations, atol=1e-5)
    np.testing.assert_allclose(
        after.poses.origins_angstrom, before.poses.origins_angstrom, atol=1e-4
    )
    np.testing.assert_allclose(
        after.ctf.defocus_angle_degrees, before.ctf.defocus_angle_degrees, atol=1e-5
    )


def test_other_files_are_refused(project, cli):
    path = write_cs(project.folder / "p.cs", project.cryosparc_fields())
    whole = path.read_bytes()
    cases = {whole[:-9]: "damaged", b"": "damaged"}
    cases[whole.replace(b"(120,), }      ", b"(120000000,), }")] = "damaged"
    for content, message in cases.items():
        path.write_bytes(content)
        assert message in cli.refuses("inspect", path)
    write_cs(path, {"uid": np.arange(2), "blob/path": np.array([{}, {}])})  # it would need pickle
    assert "Python objects" in cli.refuses("inspect", path)
    write_cs(path, project.cryosparc_fields() | {"filament/filament_uid": np.arange(120)})
    assert "helical" in cli.refuses("inspect", path)
