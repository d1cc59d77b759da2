"""The `python` source and transform."""

import random
import subprocess

import numpy as np
import pytest

from prefetch import ConfigError, Loader, SampleError
from tests.kit import (
    RAW,
    config,
    epoch,
    fingerprint,
    is_shared,
    python_source,
    python_transform,
    take,
    undisturbed,
    whole,
)
from tests.user_code import Nested


def test_the_trainer_gets_exactly_what_collate_returned_with_large_arrays_shared():
    batches = epoch(config(python_source("Nested"), workers=1))
    expected = [Nested().collect_batch(samples) for samples in ([0, 1, 2, 3], [4, 5, 6, 7], [8, 9])]
    assert fingerprint(batches) == fingerprint(expected)
    assert all(map(is_shared, batches[0]["large"]))


def test_samples_are_stacked_by_default_and_an_empty_shard_is_none():
    settings = config(python_source("Numbers", count=5, size=3))
    (images, labels), last = epoch(settings, rank=1, world_size=2)
    assert (images.tolist(), labels.tolist(), last) == ([[2] * 3, [3] * 3], [2, 3], None)


def test_global_generators_differ_for_each_sample_and_epoch_and_repeat_in_workers():
    settings = config(python_source("Random", count=8), workers=2)
    with Loader(settings) as loader:
        batches = list(loader.steps(6))
    assert len(np.unique(batches)) == 2 * 4 * 6
    assert list(map(fingerprint, batches)) == undisturbed(settings, 6)


def test_user_code_in_the_trainer_leaves_its_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    epoch(config(python_source("Random")))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_python_transform_is_repeatable_and_differs_between_epochs(photos):
    settings = config(photos, 21, transforms=[python_transform("noisy")])
    with Loader(settings) as loader:
        first, second = loader.steps(2)
        loader.set_epoch(0)
        assert take(loader, 1) == [fingerprint(first)] and (first.images != second.images).any()


@pytest.mark.parametrize(
    ("function", "message"), [("returns_floats", "must return a uint8 image"), ("forgets_labels", "0 boxes but")]
)
def test_a_wrong_result_of_a_python_transform_is_named(shapes, function, message):
    with pytest.raises(SampleError, match=f"000.jpg.*{message}"):
        whole(shapes, transforms=[python_transform(function)], output=RAW)


def test_a_factory_that_cannot_be_loaded_is_a_config_error():
    with pytest.raises(ConfigError, match=r"Cannot load tests\.user_code:Absent"):
        Loader(config(python_source("Absent"), workers=1))


@pytest.mark.slow
def test_workers_agree_on_the_order_of_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = (epoch(config(python_source("in_a_sets_order"), workers=count)) for count in (1, 2))
    assert fingerprint(first) == fingerprint(second)


@pytest.mark.slow
def test_torch_is_seeded_even_if_the_users_code_imports_it_late():
    pytest.importorskip("torch")
    settings = config(python_source("split_by_torch"), workers=2)
    with Loader(settings) as loader:
        assert take(loader, 6) == undisturbed(settings, 6)


@pytest.mark.parametrize("more", [[], [{"type": "materialize"}]], ids=str)
def test_a_new_label_is_delivered(photos, tmp_path, more):
    for _ in range(2):
        batch = whole(photos, transforms=[python_transform("relabels"), *more], cache={"path": str(tmp_path)})
        assert batch.labels.tolist() == [10] * 7 + [11] * 7 + [12] * 7


def test_an_array_follows_a_flip_as_a_map_and_is_refused_as_an_extra(photos):
    def batch(as_map):
        chain = [{"type": "center_crop", "size": 64}, python_transform("adds_red", as_map=as_map), {"type": "flip"}]
        return whole(photos, transforms=chain, output=RAW)

    assert np.array_equal((followed := batch(True)).maps["red"], followed.images[..., 0])
    with pytest.raises(ConfigError, match="'red' has the image's size, and would not follow the flip"):
        batch(False)


def test_a_transform_that_drops_a_target_or_cannot_be_imported_is_blamed(shapes, mapped, tmp_path):
    for source, key in ((shapes | {"targets": ["masks"]}, "masks"), (mapped, "maps")):
        with pytest.raises(SampleError, match=rf"the transform tests\.user_code:drops is at fault.*lacks .*{key[:-1]}"):
            whole(source, transforms=[python_transform("drops", key=key)])
    (tmp_path / "broken.py").write_text("import absent_library")
    with pytest.raises(ConfigError, match=r"transforms\.1: Cannot load broken:f.*absent_library"):
        whole(shapes, transforms=[{"type": "flip"}, {"type": "python", "function": "broken:f", "path": str(tmp_path)}])


def test_a_program_that_a_worker_starts_has_a_standard_input():
    source = {"type": "python", "factory": lambda: [subprocess.run(["cat"]).returncode]}
    assert epoch(config(source, 1, workers=1)) == [[0]]
