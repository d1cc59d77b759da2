"""`mix`, `part`, and the orders `weighted` and `shuffle` with a window."""

from collections import Counter

import numpy as np
import pytest

from prefetch import ConfigError, DataWarning, Loader, Sample, SampleError, orders, sources
from prefetch.sampling.draws import Draws
from tests.kit import config, epoch, noise, npz, python_source, whole, write
from tests.packed import listed, shards


def mix(**parts):
    return {"type": "mix", "sources": parts}


def indices(settings, epochs=1):
    loader = Loader(settings)
    return [np.concatenate([batch.indices for batch in loader]) for _ in range(epochs)]


@pytest.fixture
def uneven(tmp_path):
    """60, 30 and 10 samples of three classes."""
    labels = np.repeat([0, 1, 2], [60, 30, 10])
    return npz(tmp_path, noise(100, 2, 2, 3), labels=labels, site=np.arange(100) % 4 == 0, size=labels / 2), labels


def test_a_mix_joins_its_sources_and_matches_classes_by_name(photos, tmp_path):
    other = {"type": "folder", "path": write(tmp_path, dict.fromkeys(["b/x.jpg", "z/y.jpg"]))}
    loader = Loader(config(sources.Mix({"new": other, "old": sources.Folder(photos["path"])}), 23))
    (batch,), alone = loader, whole(photos)
    assert loader.classes == ["a", "b", "c", "z"] and batch.labels.tolist() == [1, 3, *alone.labels]
    assert batch.extras["source"] == ["new"] * 2 + ["old"] * 21 and batch.names[2:] == alone.names
    assert np.array_equal(batch.images[2:], alone.images)


def test_a_mix_of_detection_formats_and_your_own_dataset_goes_through_a_mosaic(shapes, tmp_path):
    files = {
        "data.yaml": "{train: images, names: [zebra, disc]}",
        "images/a.jpg": None,
        "labels/a.txt": "1 .5 .5 .2 .2",
    }

    class Own:
        classes = ("zebra", "ant")

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return Sample(noise(30, 30, 3), boxes=[[1, 2, 9, 9]] * 2, labels=[1, "zebra"])

    joined = mix(yolo={"type": "yolo", "path": write(tmp_path, files)}, coco=shapes, own=Own())
    loader, alone = Loader(config(joined, 52)), Loader(config(shapes, 50))
    (batch,), (expected,) = loader, alone
    names = [[loader.classes[label] for label in target["labels"]] for target in batch.targets]
    assert names[0] == ["disc"] and batch.targets[0]["boxes"].round().tolist() == [[40, 32, 60, 48]]
    assert names[1:51] == [[alone.classes[label] for label in target["labels"]] for target in expected.targets]
    assert names[51] == ["ant", "zebra"]
    steps = [{"type": "mosaic", "size": 64, "degrees": 10}]
    assert sum(len(one["boxes"]) for one in whole(joined, transforms=steps).targets) > 100


def test_a_bad_sample_of_a_mix_is_named_and_substituted(photos, tmp_path):
    other = {"type": "folder", "path": write(tmp_path, {"a/bad.jpg": "text", "b/good.jpg": None})}
    with pytest.raises(SampleError, match=r"a/bad\.jpg"):
        whole(mix(a=photos, b=other))
    with pytest.warns(DataWarning, match=r"bad\.jpg"):
        (batch,) = epoch(config(mix(a=photos, b=other), 23, on_error="substitute", tail="drop"))
    assert np.flatnonzero(batch.substituted).tolist() == [21]


def test_sources_that_cannot_be_mixed_are_refused(photos, mapped, uneven):
    for other, message in ((uneven[0], "only numbers"), (mapped, "differ in their maps")):
        with pytest.raises(ConfigError, match=message):
            whole(mix(a=photos, b=other))


@pytest.mark.slow
def test_the_order_of_a_mixs_sources_tells_two_daemons_apart(photos):
    parts = {"a": photos | {"part": [0, 0.5]}, "b": photos | {"part": [0.5, 1]}}
    loaders = [Loader(config(mix(**dict(order)), workers=1)) for order in (parts.items(), reversed(parts.items()))]
    assert [next(iter(loader)).extras["source"][0] for loader in loaders] == ["a", "b"]


def test_parts_by_class_are_disjoint_whole_stratified_and_fixed(uneven):
    source, labels = uneven[0] | {"part_by": "class"}, uneven[1]
    train, val = (
        indices(config(source | {"part": part}, seed=seed))[0] for seed, part in enumerate([[0, 0.8], [0.8, 1]])
    )
    assert sorted([*train, *val]) == list(range(100)) and np.bincount(labels[val]).tolist() == [12, 6, 2]
    assert val[:6].tolist() == [4, 15, 16, 21, 24, 29]  # checkpoints rely on it
    with pytest.raises(ConfigError, match="holds nothing"):
        whole(source | {"part": [0.8, 0.2]})


def test_parts_by_class_with_different_subsets_share_nothing(uneven):
    source = uneven[0] | {"part_by": "class"}
    train = indices(config(source | {"part": [0, 0.5], "subset": {"labels": [1, 2]}}))[0]
    assert len(train) == 20 and not set(train) & set(indices(config(source | {"part": [0.5, 1]}))[0])


@pytest.mark.slow
def test_a_part_is_the_same_from_a_folder_and_from_tars_and_works_on_any_source(photos, shapes, tmp_path):
    tars = shards(tmp_path, listed(photos["path"]), 5)
    assert whole(tars | {"part": [0.3, 0.6]}).names == whole(photos | {"part": [0.3, 0.6]}).names
    own = python_source("Described", images=shapes["images"], annotations=shapes["annotations"])
    for source in (shapes, own):
        order = {"type": "shuffle", "group_by_aspect": True}
        halves = [indices(config(source | {"part": part}, 1, order=order))[0] for part in ([0, 0.5], [0.5, 1])]
        assert sorted(np.concatenate(halves)) == list(range(50)) and 15 <= len(halves[0]) <= 35


def test_weighted_balances_the_classes_and_repeats_no_sample_before_its_turn(uneven):
    source, labels = uneven
    first, second = indices(config(source, 10, order=orders.Weighted(samples=90)), 2)
    assert np.bincount(labels[first]).tolist() == [30, 30, 30] and set(first) != set(second)
    assert {(labels[index], count) for index, count in Counter(first).items()} == {(0, 1), (1, 1), (2, 3)}
    assert len(set(labels[first[:10]])) > 1


def test_weighted_follows_its_weights_for_a_class_a_column_or_a_source(uneven, photos):
    source, labels = uneven
    (drawn,) = indices(config(source, 10, order={"type": "weighted", "weights": {0: 3, 1: 0}}))
    assert np.bincount(labels[drawn]).tolist() == [75, 0, 25]
    (drawn,) = indices(config(source | {"extras": ["site"]}, 10, order={"type": "weighted", "by": "site"}))
    assert np.count_nonzero(drawn % 4 == 0) == 50
    order = {"type": "weighted", "by": "source", "weights": {"b": 4}, "samples": 20}
    (batch,) = epoch(config(mix(a=photos, b=photos | {"part": [0, 0.3]}), 20, order=order))
    assert Counter(batch.extras["source"]) == {"a": 4, "b": 16}


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ({"type": "weighted", "by": "site"}, "not among the source's extras"),
        ({"type": "weighted", "by": "size"}, "whole number"),
        ({"type": "weighted", "weights": {"cat": 2}}, "no sample has that class"),
        ({"type": "weighted", "weights": {0: 0, 1: 0, 2: 0}}, "all weights are 0"),
        ({"type": "shuffle", "window": 2}, "needs a source of tars"),
        ({"type": "shuffle", "window": 2, "group_by_aspect": True}, "does not go with"),
    ],
)
def test_an_order_that_does_not_fit_is_refused(uneven, order, message):
    with pytest.raises(ConfigError, match=message):
        Loader(config(uneven[0] | {"extras": ["size"]}, order=order))


def test_a_long_shuffle_in_pieces_is_the_whole_shuffle():
    draws, count = Draws.keyed(3), 2_200_003
    pieces, expected = draws.permutation_in_pieces(count), draws.permutation(count)
    positions = np.arange(0, count, 997)
    assert np.array_equal(pieces.whole(), expected) and np.array_equal(pieces[positions], expected[positions])
