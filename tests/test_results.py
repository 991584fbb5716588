"""What a Python caller gets back."""

import cryorient


def test_results_print_as_one_short_line(entry, estimator):
    known, new = entry.halves
    predicted = cryorient.predict(estimator, new[:50])
    rebuilt = cryorient.reconstruct(known, halves=True)
    results = {
        "400 + 400 particles": entry,
        "likelihood model of 40 px": estimator,
        "50 particles": predicted,
        "50 poses in C2, of mean confidence": predicted.poses,
        "mean error": cryorient.score(predicted, new[:50]),
        "from 400 particles": rebuilt,
        "at FSC 0.143": cryorient.fsc(*rebuilt.half_maps),
        "final map": cryorient.postprocess(*rebuilt.half_maps),
        "masked PCC": cryorient.evaluate(entry, known, new),
        "can run": cryorient.inspect(new),
        "over 36,864 rotations": cryorient.distribution(estimator, new, first=1),
        "C2": cryorient.find_symmetry(entry.folder / "truth.mrc"),
    }
    for expected, result in results.items():
        assert expected in repr(result)
        assert len(repr(result)) < 300
        assert "\n" not in repr(result)
