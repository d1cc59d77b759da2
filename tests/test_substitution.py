"""`on_error: substitute`."""

from pathlib import Path

import pytest

from prefetch import DataWarning, Loader, SampleError
from tests.kit import AUGMENTED, config, fingerprint, python_source, undisturbed

pytestmark = pytest.mark.filterwarnings("ignore::prefetch.DataWarning")


def spoil(source, *numbers):
    for number in numbers:
        path = next(Path(source["path"]).rglob(f"{number:02}.jpg"))
        path.write_bytes(path.read_bytes()[:-200])


def test_a_substitute_is_marked_repeatable_of_the_same_aspect_and_logged_once(own_photos):
    settings = config(own_photos, 7, workers=2, on_error="substitute", **AUGMENTED)
    with Loader(settings | {"runtime": {"workers": 0}}) as loader:
        sound = list(loader.steps(12))
    spoil(own_photos, 3)
    with pytest.warns(DataWarning, match=r"a/03\.jpg.*stands in") as warnings, Loader(settings) as loader:
        batches = list(loader.steps(12))
    assert len(warnings) == 1 and list(map(fingerprint, batches)) == undisturbed(settings, 12)
    for batch, expected in zip(batches, sound, strict=True):
        bad = expected.indices == 3
        assert (batch.substituted == bad).all() and (batch.indices[~bad] == expected.indices[~bad]).all()
        assert all(index % 3 == 0 and index != 3 for index in batch.indices[bad])


def test_a_substitute_has_the_same_identity(own_photos):
    spoil(own_photos, 8, 9)
    with Loader(config(own_photos, 8, order={"type": "identity"}, on_error="substitute")) as loader:
        batches = list(loader.steps(20))
    assert sum(batch.substituted.sum() for batch in batches) > 4
    assert all((batch.labels[::4] == batch.labels.reshape(2, 4).T).all() for batch in batches)


def test_more_bad_samples_than_the_budget_are_an_error(own_photos):
    spoil(own_photos, 1, 9, 17)
    settings = config(own_photos, 3, tail="drop", on_error="substitute", error_budget=3)
    assert len(undisturbed(settings, 14)) == 14
    settings["streams"]["train"]["error_budget"] = 2
    with pytest.raises(SampleError, match="error_budget of 2"):
        undisturbed(settings, 14)


@pytest.mark.parametrize("fault", ["missing", "bug"])
def test_a_users_missing_file_is_substituted_and_a_users_bug_is_not(tmp_path, fault):
    source = python_source("Faulty", fault=fault, marks=str(tmp_path))
    with Loader(config(source, 40, tail="drop", on_error="substitute")) as loader:
        if fault == "bug":
            with pytest.raises(SampleError, match="ZeroDivisionError"):
                list(loader)
        else:
            assert set(next(iter(loader))[1]) == set(range(40)) - {13}
