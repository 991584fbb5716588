import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from projects import assert_same_map, map_of, write_cs
from scipy.spatial.transform import Rotation

import cryorient
from cryorient import InputError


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
