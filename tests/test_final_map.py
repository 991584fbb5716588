"""Post-processing, the hand, `align`, and rough particles."""

import json
import re
from dataclasses import replace

import mrcfile
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import cryorient
from cryorient import InputError, Map, Roughness, point_group, read_map
from cryorient.imaging import Grid
from cryorient.maps.fsc import FscCurve, compare_maps
from cryorient.maps.hand import find_hand
from cryorient.maps.superposition import superpose
from cryorient.maps.symmetry_mates import has_symmetry
from cryorient.report.final_map import Course, final_map_report
from cryorient.simulation.molecules import Molecule, generate_molecule

C1, GRID = point_group("C1"), Grid(64, 3.0)


def made_up(seed, group="C1"):
    return generate_molecule(point_group(group), np.random.default_rng(seed), 120)


def noisy(density, level, seed):
    noise = np.random.default_rng(seed).standard_normal(density.density.shape, np.float32)
    return replace(density, density=density.density + level * noise)


@pytest.fixture(scope="module")
def truth():
    return made_up(0).density(GRID).filtered(np.exp(-((np.arange(33) / 14) ** 2)))


@pytest.fixture(scope="module")
def halves(truth):
    return noisy(truth, 0.1, 1), noisy(truth, 0.1, 2)


@pytest.fixture(scope="module")
def result(halves):
    return cryorient.postprocess(*halves)


def test_the_claim_is_where_the_mean_stops_matching_the_truth(truth, result):
    true = compare_maps(result.halves.mean, truth, result.mask).resolution_angstrom(0.5)
    assert result.resolution_angstrom == pytest.approx(true, rel=0.06)
    assert result.group.name == "C1"
    assert not result.limited_by_nyquist


def test_a_curve_that_hovers_at_the_threshold_gains_nothing_by_it():
    def last_shell(*middle):
        values = np.r_[np.ones(10), middle, np.resize([0.05, -0.03, 0.08, 0], 23 - len(middle))]
        return FscCurve(values, Grid(64, 1.0)).last_shell(0.143)

    assert last_shell(0.8, 0.6, 0.4, 0.3, 0.16) == 14
    assert last_shell(0.8, 0.6, 0.4, 0.3, 0.16, 0.15, 0.19, 0.18) == 14


def test_relion_agrees_to_a_shell(halves, relion, cli, tmp_path):
    paths = [tmp_path / f"run_half{k}_class001_unfil.mrc" for k in (1, 2)]
    for half, path in zip(halves, paths, strict=True):
        half.save(path)
    cli("postprocess", *paths, "-o", tmp_path / "out")
    ours = json.loads((tmp_path / "out/result.json").read_text())["resolution_angstrom"]
    options = ("--i", paths[0], "--mask", "out/mask.mrc", "--angpix", 3, "--o", "./relion")
    text = relion(tmp_path, "postprocess", *options)
    theirs = float(re.search(r"FINAL RESOLUTION:\s+([\d.]+)", text)[1])
    assert abs(GRID.side_angstrom / ours - GRID.side_angstrom / theirs) <= 1


@pytest.mark.parametrize("blur", [0, 0.8])
def test_a_mask_cut_from_the_map_does_not_raise_the_claim(halves, result, blur):
    mean = result.halves.mean.density
    tight = Map(gaussian_filter(np.float32(mean > np.quantile(mean, 0.98)), blur), 3.0)
    assert (
        compare_maps(*halves, tight).resolution_angstrom(0.143) < 0.95 * result.resolution_angstrom
    )
    own = cryorient.postprocess(*halves, mask=tight)
    assert own.resolution_angstrom > 0.95 * result.resolution_angstrom
    assert "widened" in own.notes[0]


def test_what_is_not_gold_standard_gets_no_resolution(truth, halves):
    empty = replace(truth, density=0 * truth.density)
    cases = {
        "identical": (halves[0], halves[0]),
        "not independent": [noisy(half, 0.05, 3) for half in halves],
        "no common structure": (noisy(empty, 1, 1), noisy(empty, 1, 2)),
        "one reference": [replace(half, aligned_resolution_angstrom=7.0) for half in halves],
    }
    for reason, pair in cases.items():
        own = cryorient.postprocess(*pair)
        assert own.resolution_angstrom is None
        assert reason in own.why_no_resolution
        assert reason in final_map_report(own, "maps", Course())


def test_nyquist_and_filters_are_named_as_the_limit(halves):
    binned = cryorient.postprocess(*(half.resampled(GRID.with_box(32)) for half in halves))
    assert binned.resolution_angstrom == pytest.approx(12, rel=0.07)
    assert "is the limit" in binned.notes[0]
    filtered = cryorient.postprocess(*(half.filtered(np.ones(13)) for half in halves))
    assert filtered.resolution_angstrom >= GRID.side_angstrom / 12
    assert "low-pass filter" in filtered.notes[0]


def test_local_resolution_finds_the_blurred_side(truth):
    blurred = truth.filtered(np.exp(-((np.arange(33) / 9) ** 2))).density
    right = np.clip((np.arange(64) - 28) / 8, 0, 1).astype(np.float32)
    mixed = Map(truth.density * (1 - right) + blurred * right, 3.0)
    own = cryorient.postprocess(noisy(mixed, 0.1, 1), noisy(mixed, 0.1, 2))
    local = np.where(own.mask.density > 0.9, own.local_resolution.density, np.nan)
    assert np.nanmedian(local[..., 42:]) > 1.2 * np.nanmedian(local[..., :24])


@pytest.mark.parametrize("name", ["D3", "I"])
def test_the_imposed_group_is_found(name):
    pair = [made_up(seed, name).density(Grid(48, 3.0)) for seed in (1, 2)]
    assert cryorient.postprocess(*pair).group.name == name
    tiny = [noisy(Map(np.zeros((16, 16, 16), np.float32), 3.0), 1, seed) for seed in (1, 2)]
    assert cryorient.postprocess(*tiny).group.name == "C1"


def test_the_report_shows_a_refinement_and_escapes_text(result):
    row = {"iteration": 1, "search": "global", "particles_kept": 1234, "seconds": 2.0}
    course = Course(np.eye(3), [row | {"resolution_angstrom": None}], [("a", "<b>b")], ["<i>"])
    page = final_map_report(result, "<script>", course)
    assert "1,234" in page
    assert not re.search("<script>|<b>b|<i>", page)


def helical_bundle(seed):
    """Thirty right-handed helices of backbone atoms, side by side."""
    rng, steps, atoms = np.random.default_rng(seed), np.arange(-36, 36) / 3, []
    for centre in np.mgrid[-2:3, -2.5:3].reshape(2, -1).T:
        angles = np.radians(100 * steps + rng.uniform(0, 360))
        helix = np.c_[1.9 * np.cos(angles), 1.9 * np.sin(angles), 1.5 * steps]
        tilted = Rotation.from_rotvec(rng.normal(0, 0.06, 3)).apply(helix)
        atoms.append(tilted + np.append(11 * centre, 0))
    atoms = Rotation.random(random_state=rng).apply(np.concatenate(atoms))
    return noisy(Molecule(atoms, np.ones(len(atoms))).density(Grid(72, 1.6)), 0.02, seed)


def test_helices_give_the_hand_unless_a_reference_or_a_filter_took_it():
    bundle = helical_bundle(0)
    assert find_hand(bundle, C1).verdict == "right"
    assert find_hand(Map(bundle.density[::-1].copy(), 1.6), C1).verdict == "left"
    assert find_hand(replace(bundle, aligned_resolution_angstrom=10.0), C1).verdict == "right"
    assert find_hand(replace(bundle, aligned_resolution_angstrom=4.0), C1).verdict == "undecided"
    assert find_hand(noisy(bundle.filtered(np.ones(15)), 0.02, 1), C1).verdict == "undecided"


def test_a_protein_gives_its_hand_and_a_made_up_one_does_not(shared):
    atoms, grid = np.load(shared / "data/molecules/8wg7.npz"), Grid(96, 1.6)
    protein = Molecule(atoms["xyz"], atoms["number"]).density(grid)
    assert find_hand(protein, C1).verdict == "right"
    assert find_hand(protein.mirrored(), C1).verdict == "left"
    assert find_hand(made_up(1).density(grid), C1).verdict == "undecided"


@pytest.mark.parametrize("name", ["D3", "T", "I3", "I4"])
def test_mirroring_keeps_each_group_on_its_axes(name):
    density = made_up(2, name).density(Grid(48, 3.0))
    assert has_symmetry(density.mirrored(), point_group(name))
    assert compare_maps(density, density.mirrored()).correlation < 0.95


@settings(max_examples=4)
@given(st.integers(0, 1000), st.booleans())
def test_superposition_recovers_any_move(seed, mirrored):
    molecule, rng = made_up(seed), np.random.default_rng(seed)
    rotation, shift = Rotation.random(random_state=rng).as_matrix(), rng.normal(0, 5, 3)
    positions = (molecule.positions_angstrom @ rotation.T + shift) * (-1 if mirrored else 1)
    moved = replace(molecule, positions_angstrom=positions).density(Grid(51, 3.5))
    fit = superpose(noisy(moved, 0.05, seed), reference := molecule.density(GRID))
    assert fit.mirrored == mirrored
    assert fit.rotation == pytest.approx(rotation, abs=0.01)
    assert fit.shift_angstrom == pytest.approx(shift, abs=0.5)
    assert compare_maps(fit.moved_map(moved, GRID), reference).correlation > 0.95


def test_poses_move_with_the_map(entry, cli, tmp_path):
    source, star = entry.folder / "truth.mrc", entry.folder / "particles_0.star"
    rotation = Rotation.from_rotvec([0.5, 1, 0.2]).as_matrix()
    target = read_map(source).turned(-rotation, (8, -5, 6))
    target.write(tmp_path / "target.mrc", (10, 20, 30))
    for name, how in (("moved", tmp_path / "target.mrc"), ("flipped", "--flip")):
        cli("align", source, how, "-o", tmp_path / f"{name}.mrc", "--particles", star)
        rebuilt = cryorient.reconstruct(tmp_path / f"{name}.star", symmetry="C1").map
        expected = target if name == "moved" else read_map(source).mirrored()
        assert compare_maps(read_map(tmp_path / f"{name}.mrc"), expected).correlation > 0.97
        assert compare_maps(rebuilt, expected).fsc.values[2:12].min() > 0.85
    with mrcfile.open(tmp_path / "moved.mrc") as file:
        assert file.header.origin.tolist() == (10, 20, 30)


def test_a_map_takes_a_models_own_coordinates(truth, tmp_path):
    positions = made_up(0).positions_angstrom[:, [1, 2, 0]] + [100, 200, -50]
    line = "ATOM  {0:5d}  CA  ALA A{0:4d}    {1:8.3f}{2:8.3f}{3:8.3f}  1.00  0.00           C\n"
    (tmp_path / "a.pdb").write_text("".join(line.format(k, *p) for k, p in enumerate(positions)))
    aligned = cryorient.align(truth, tmp_path / "a.pdb")
    voxels = np.rint((positions - aligned.origin_angstrom) / 3).astype(int)
    at_atoms = aligned.map.density[tuple(voxels.T[::-1])].mean()
    assert at_atoms > 0.95 * (truth.density**2).sum() / truth.density.sum()


def test_unrelated_maps_are_refused(truth):
    with pytest.raises(InputError, match="does not match"):
        cryorient.align(truth, made_up(5).density(GRID))
    with pytest.raises(InputError, match="either a reference"):
        cryorient.align(truth)


def test_fsc_draws_and_notices_misalignment(truth, halves, cli, tmp_path):
    assert cryorient.fsc(*halves).misalignment is None
    assert "mirror" in cryorient.fsc(truth.mirrored(), truth).misalignment
    truth.save(tmp_path / "a.mrc")
    truth.turned(Rotation.from_rotvec([0, 0.3, 0]).as_matrix()).save(tmp_path / "b.mrc")
    text = cli("fsc", tmp_path / "a.mrc", tmp_path / "b.mrc", "-o", tmp_path / "fsc.png")
    assert "not to be aligned, by 17°" in text
    assert (tmp_path / "fsc.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("symmetry", ["C1", "C3"])
def test_rough_particles_reconstruct_their_truth_less_well(symmetry, tmp_path):
    agreement = {}
    for rough in (False, True):
        folder, size = tmp_path / str(rough), {"box": 40, "pixel_size_angstrom": 5.0}
        entry = cryorient.simulate(
            None, folder, symmetry=symmetry, particles_per_half=300, rough=rough, **size
        )
        rebuilt = cryorient.reconstruct(entry.halves[0]).map
        agreement[rough] = cryorient.fsc(rebuilt, folder / "truth.mrc").fsc.values[1:12].mean()
    assert 0.5 < agreement[True] < agreement[False]
    assert has_symmetry(read_map(folder / "truth.mrc"), point_group(symmetry))


def test_rough_noise_is_coloured_with_unit_variance():
    noise = Roughness().images(np.zeros((50, 64, 64)), None, GRID, np.random.default_rng(0))
    power = (np.abs(np.fft.rfft2(noise)) ** 2).mean(axis=0)[0]
    assert noise.var() == pytest.approx(1, abs=0.05)
    assert power[1:4].mean() > 2 * power[25:].mean()
    with pytest.raises(InputError, match="ice_fraction"):
        Roughness(ice_fraction=2)
