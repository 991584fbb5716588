"""2D classes by likelihood: the steps against slow references, and the claims on awkward data."""

import mrcfile
import numpy as np
import pytest
from projects import Project
from scipy import fft, ndimage, special

import cryorient
from cryorient.alignment.likelihood import likeliest_scale, log_posterior, products
from cryorient.classes import centring, refinement
from cryorient.classes.expectation import SCALE_PRIOR, expect
from cryorient.classes.kmeans import Assignment
from cryorient.classes.presentation import ranking
from cryorient.classes.pruning import prune
from cryorient.classes.references import Fits, MaskedBasis, ReferencePrior
from cryorient.classes.whitening import whiten
from cryorient.imaging import distance_from_centre
from cryorient.particles.sources import ParticleSource

COUNT, BOX, PIXEL = 600, 40, 4.5


def simulate(folder, **settings):
    usual = {"particles_per_half": COUNT, "box": BOX, "pixel_size_angstrom": PIXEL, "seed": 4}
    return cryorient.simulate(None, folder, **usual | {"snr": 0.5} | settings)


@pytest.fixture(scope="module")
def picks(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("picks"), shift_sd_angstrom=2)


@pytest.fixture(scope="module")
def result(picks):
    return cryorient.classify(picks.halves[1], classes=12)


@pytest.mark.parametrize("seed", range(3))
def test_the_expectation_is_the_engines_likelihood_over_all_angles(seed, picks):
    rng, count = np.random.default_rng(seed), 18
    batch = ParticleSource.of(picks.halves[1], radius=9).read(rng.permutation(COUNT)[:count])
    batch.transforms[:, :, :2] /= 2 * batch.transforms[:, :, :2].std()
    basis = MaskedBasis.of(batch.disc, 0.35, batch.weights.mean(axis=0))
    angles = rng.uniform(0, 6, count)
    alone = Fits(
        Assignment(np.arange(count), angles > 3, angles), np.zeros((count, 2)), angles * 0 + 1
    )
    sums = basis.sums(batch, alone, count)
    references = ReferencePrior.of(basis, sums).references(sums)
    origins = rng.normal(0, 0.002, (count, 2))
    fits, found = expect(batch, references, np.zeros(2 * count), origins[:, None], 1.0)

    # Each image made one reference, and finds it again.
    assert (fits.classes == alone.classes).all()
    assert np.abs(np.angle(np.exp(1j * (fits.assignment.angle_radians - angles)))).max() < 0.1
    steerable, centred = references.templates.basis, batch.centred(origins * BOX * PIXEL)
    trials = np.arange(180) * np.pi / 90
    for number in rng.choice(2 * count, 4):
        copies = np.tile(references.coefficients[number // 2], (len(trials), 1))
        planes = steerable.synthesise(
            steerable.layout.turned(copies, trials * 0 + number % 2 > 0, trials)
        )
        signal = np.broadcast_to(
            planes[:, :, 0] + 1j * planes[:, :, 1], (count, *planes[:, :, 0].shape)
        )
        match, norm = products(centred, signal).sum(axis=(3, 4))
        best, norm = match.max(axis=1), norm.mean(axis=1)
        scale = likeliest_scale(best, norm, SCALE_PRIOR).clip(0.05)
        spread = special.logsumexp(2 * (match - best[:, None]), axis=1) - np.log(len(trials))
        slow = log_posterior(best, norm, scale, SCALE_PRIOR) + spread
        np.testing.assert_allclose(found[:, number], slow, rtol=0.1, atol=1.5)


@pytest.mark.parametrize("seed", range(5))
def test_pruning_keeps_one_of_each_kind(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.integers(2, 6)
    kind_of_class = rng.permutation(np.arange(4 * kinds) % kinds)
    fits = 20.0 * (rng.integers(kinds, size=(500, 1)) == kind_of_class)
    fits += rng.normal(0, 0.5, fits.shape)
    kept = np.ones(len(kind_of_class), bool)
    assert sorted(kind_of_class[prune(fits, kept, kinds) > 0]) == list(range(kinds))
    for _ in range(8):
        kept = prune(fits, kept, len(kept)) > 0
    assert sorted(kind_of_class[kept]) == list(range(kinds))


def test_a_small_class_needs_more_to_rank_high():
    label = np.repeat([7, 2, 4], [4, 300, 300])
    assert ranking(label, np.repeat([1.0, 0.2, 0.95], [4, 300, 300])).tolist() == [4, 7, 2]


def test_the_coarse_search_finds_the_origins_of_the_full_one(tmp_path, monkeypatch):
    particles = simulate(tmp_path, shift_sd_angstrom=11, particles_per_half=300).halves[1]
    whitened, errors = whiten(particles), []
    for kept in (centring.SHIFTS_KEPT, 1000):
        monkeypatch.setattr(centring, "SHIFTS_KEPT", kept)
        found = centring.centre(whitened, most_rounds=1) * BOX * PIXEL
        errors.append(np.quantile(np.hypot(*(found - particles.poses.origins_angstrom).T), 0.9))
    assert errors[0] < 1.2 * errors[1] < 2 * PIXEL


def test_no_resolution_is_claimed_where_there_is_only_noise(picks, result, tmp_path):
    project, last_shell = Project.from_entry(picks.folder, tmp_path, COUNT), 7
    radii = np.hypot(fft.fftfreq(BOX, 1 / BOX)[:, None], np.arange(BOX // 2 + 1))
    noise = np.random.default_rng(0).standard_normal(project.images.shape) * project.images.std()
    mixed = np.where(radii < last_shell, fft.rfft2(project.images), fft.rfft2(noise))
    project.store_images(images=fft.irfft2(mixed).astype(np.float32))
    blurred = cryorient.classify(project.write(), classes=12)
    shells, sharp = (BOX * PIXEL / r.class_resolutions_angstrom for r in (blurred, result))
    # The mask, and the pooling of shells, each spread a sharp cut by a shell or two.
    assert last_shell - 1 < np.median(shells) < last_shell + 4
    assert np.median(sharp) > last_shell + 9


def test_the_diameter_is_found_or_given(picks, result, cli, tmp_path):
    density = cryorient.read_map(picks.folder / "truth.mrc").density
    extent = 2 * PIXEL * distance_from_centre(BOX, 3)[density > 0.2 * density.max()].max()
    assert 0.9 * extent < result.diameter_angstrom < 1.3 * extent
    given = cryorient.classify(picks.halves[1][:200], diameter_angstrom=70)
    assert given.diameter_angstrom == pytest.approx(70)
    outside = distance_from_centre(BOX, 2) * PIXEL > 50
    assert np.abs(given.averages[:, outside]).max() < 0.03 * given.averages.max()
    for wrong in (0, 181, "nan"):
        refusal = cli.refuses("classify", picks.halves[1].path, "-o", tmp_path, "--diameter", wrong)
        assert "--diameter must be from 36 to 180 Å" in refusal


def test_packed_spheres_give_few_classes_and_say_so(picks, tmp_path, cli):
    project, rng = Project.from_entry(picks.folder, tmp_path, COUNT), np.random.default_rng(0)
    y, x = np.indices((BOX, BOX)) - BOX // 2

    def shell(centre):
        squares = (x - centre.real) ** 2 + (y - centre.imag) ** 2
        return np.sqrt((11**2 - squares).clip(0)) - np.sqrt((8**2 - squares).clip(0))

    for image in project.images:
        directions = np.exp(1j * (rng.uniform(0, 7) + 1.05 * np.flatnonzero(rng.random(6) < 0.6)))
        image[:] = ndimage.gaussian_filter(sum(map(shell, [0j, *26 * directions])), 0.7)
    images = project.filtered_by_ctf(lambda ctf: ctf)
    project.store_images(
        images=(images / images.std() + 2 * rng.standard_normal(images.shape)).astype(np.float32)
    )
    assert "cannot be told apart" in cli("classify", project.write(), "-o", tmp_path / "out")
    assert "cannot be told apart" in (tmp_path / "out" / "report.html").read_text()
    averages = mrcfile.read(tmp_path / "out" / "classes.mrcs").reshape(-1, BOX * BOX)
    assert len(averages) <= 3
    assert (np.abs(np.hypot(x, y).ravel()[averages.argmax(axis=1)] - 8.5) < 2).all()


def test_images_beyond_those_in_memory_are_classed_as_well(picks, result, monkeypatch):
    monkeypatch.setattr(refinement, "FEWEST_HELD", 400)
    monkeypatch.setattr(refinement, "HELD_PER_CLASS", 1)
    streamed = cryorient.classify(picks.halves[1], classes=12)
    views = picks.halves[1].poses.rotations[:, :, 2]

    def tightness(found):
        same = found.assignment.label[:, None] == found.assignment.label
        return np.abs(views @ views.T)[same].mean()

    assert tightness(streamed) > tightness(result) - 0.03 > 0.65  # 0.5 for random classes
    # The score means the same in both runs.
    assert np.median(streamed.particle_scores) == pytest.approx(
        np.median(result.particle_scores), rel=0.25
    )
    assert np.quantile(streamed.particle_scores, 0.1) > 0
