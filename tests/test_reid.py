"""Orders, tables and columns for re-identification."""

from collections import Counter

import h5py
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from prefetch import ConfigError, Loader
from prefetch.sampling.identity_orders import Identity
from prefetch.sampling.orders import Population
from tests.kit import config, epoch, noise, picture, whole
from tests.test_plan import steps_of

LABELS = np.repeat(np.arange(10, 22), [1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 4, 20])


@pytest.fixture
def people(tmp_path):
    count = len(LABELS)
    with h5py.File(tmp_path / "people.h5", "w") as file:
        file["image_data"], file["label"], file["cid"] = noise(count, 8, 6, 3), LABELS, np.arange(count)[:, None] % 6
        file["id"] = np.arange(count)[:, None] + 500
        file["image_name"] = np.array([[f"é{n}.jpg"] for n in range(count)], h5py.string_dtype())
    return {"type": "hdf5", "path": str(tmp_path / "people.h5"), "images": "image_data", "labels": "label"}


def shards(people, order, ranks=2):
    settings = config(people, 8 * ranks, order=order, tail="wrap")
    return [batch for rank in range(ranks) for batch in epoch(settings, rank=rank, world_size=ranks)]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), *[st.integers(1, 4)] * 3, st.integers(0, 9))
def test_a_step_has_distinct_identities_and_repeats_only_the_images_of_small_ones(counts, p, k, ranks, seed):
    assume(len(counts) >= p * ranks)
    labels = np.repeat(np.arange(len(counts)), counts)
    steps = steps_of(Identity(k), 0, p * k, ranks, "drop", seed=seed, population=Population(len(labels), labels))
    assert steps
    for step in steps:
        groups = np.concatenate([rows.samples for rows in step]).reshape(p * ranks, k)
        assert len(set(labels[groups[:, 0]])) == p * ranks
        for group in groups:
            (identity,) = set(labels[group])
            assert len(set(group)) == min(k, counts[identity])


def test_the_pair_tables_hold_every_positive_and_negative_pair(people):
    for batch in shards(people, {"type": "identity", "instances": 4, "pair_tables": True}):
        positive, negative = (batch.extras[f"{kind}_pairs"].tolist() for kind in ("positive", "negative"))
        assert (len(positive), len(negative)) == (2 * 4 * 3, 2 * 4 * 4 * 1)
        assert sorted(positive + negative) == [[i, j] for i in range(8) for j in range(8) if i != j]
        assert all(batch.labels[i] == batch.labels[j] for i, j in positive)


@pytest.mark.parametrize("order", ["pairs", "triplets"])
def test_each_identity_anchors_one_shard_and_its_table_is_true(people, order):
    batches = shards(people, {"type": order})
    assert Counter(batch.labels[0] for batch in batches) == Counter(range(10, 22))
    for batch in batches:
        (first, second, third), labels = batch.extras[order].T, batch.labels
        assert (labels == labels[0]).tolist() == [True] * 4 + [False] * 4 and (first != second).all()
        if order == "pairs":
            assert ((labels[first] == labels[second]) == third).all() and third.mean() == 0.5
        else:
            assert (labels[first] == labels[second]).all() and (labels[first] != labels[third]).all()
    assert len({batch.extras[order].tobytes() for batch in batches}) == len(batches)


def test_too_few_identities_are_an_error_at_the_start(people):
    with pytest.raises(ConfigError, match="needs 16 identities, and the source has 12"):
        Loader(config(people, 64, order={"type": "identity"}))


def test_evaluation_is_in_order_with_ids_and_names_and_strangers(people):
    settings = config(people | {"subset": {"labels": [10, 15]}, "relabel": "contiguous"})
    columns = {"ids": "id", "names": "image_name", "extras": ["cid", "image_name"], "subset": {"labels": [16, 21]}}
    settings["streams"]["val"] = {"source": people | columns, "batch_size": 3}
    batch = epoch(settings, "val")[0]
    assert (batch.ids, batch.labels.tolist(), batch.extras["cid"].tolist()) == ([521, 522, 523], [16] * 3, [3, 4, 5])
    assert batch.names == batch.extras["image_name"] == ["é21.jpg", "é22.jpg", "é23.jpg"]


def test_a_subset_is_consecutive_identities_from_a_seeded_start(people):
    subsets = [sorted(set(whole(people | {"subset": {"identities": 3, "seed": seed}}).labels)) for seed in range(6)]
    assert all(labels == list(range(labels[0], labels[0] + 3)) for labels in subsets)
    assert len({labels[0] for labels in subsets}) > 1


def test_a_lookup_table_is_joined_by_label(people, tmp_path):
    features = np.random.default_rng(0).random((12, 5), np.float32)
    np.save(tmp_path / "features.npy", features)
    source = people | {"lookup": {"reference": str(tmp_path / "features.npy")}}
    assert (whole(source | {"relabel": "from_zero"}).extras["reference"] == features[LABELS - 10]).all()
    with pytest.raises(ConfigError, match="12 rows, and the labels run from 10 to 21"):
        whole(source)


def test_the_names_of_crops_give_identity_and_camera(tmp_path):
    for name in ("0002_c1s1_000451_03.jpg", "-1_c3s2_000001_00.jpg", "0107_c12_f0046182.jpg"):
        picture(tmp_path / name)
    batch = whole({"type": "folder", "path": str(tmp_path), "reid_names": True})
    assert (batch.labels.tolist(), batch.extras["cid"].tolist()) == ([-1, 2, 107], [3, 1, 12])
