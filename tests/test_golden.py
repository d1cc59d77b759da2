"""What a checkpoint relies on. If one of these fails, resumed runs have changed: mend the code, not the figures."""

import json

import numpy as np
import pytest
import yaml

from prefetch import Loader
from prefetch.sampling.draws import Draws
from tests.kit import config, epoch, fingerprint, noise, npz, python_source

ORDERS = {
    "shuffle": ([23, 0, 6, 1, 20, 9, 21, 17], "3958597cebe8"),
    "repeat_factor": ([21, 9, 5, 14, 0, 12, 19, 22], "5261005a6e85"),
    "identity": ([0, 8, 13, 11, 18, 19, 15, 17], "b474a42f08fe"),
    "pairs": ([4, 7, 1, 0, 12, 23, 15, 20], "773820d86e18"),
    "triplets": ([4, 7, 1, 0, 12, 23, 15, 20], "e74e8105e3ec"),
}
TRANSFORMS = {
    "{type: resize, short_edge: [20, 30, 40]}": "8f3d114186fa",
    "{type: flip, vertical: 0.5}": "5e8db1c16d87",
    "{type: random_crop, size: 100, padding: 4}": "804f79a3753f",
    "{type: random_crop, size: 100, max_size: 200}": "ff34063cd0b8",
    "{type: random_resized_crop, size: 32}": "eabc4ca5094c",
    "{type: scale_jitter, size: 64}": "c749045a9f7f",
    "{type: mosaic, size: 64}": "6c33a26a405b",
    "{type: one_of, choices: [[], [{type: flip, horizontal: 1}]]}": "bc67aa02361f",
}
CHECKPOINT = """
{"format": 1, "epoch": 1, "step": 1, "world_size": 1, "stream": {"source.type": "npz", "source.labels":
"labels", "batch_size": 8, "seed": 7, "order.type": "shuffle", "transforms.0.type": "random_crop",
"transforms.0.size": 8, "transforms.0.padding": 2, "transforms.1.type": "flip", "tail": "drop",
"data.samples": 24, "data.hash": "ddd80a5523afb729"}}
"""


@pytest.fixture
def people(tmp_path):
    return npz(tmp_path, noise(24, 8, 8, 3), labels=np.repeat([0, 1, 2, 3, 4, 5], [9, 5, 4, 2, 2, 2]))


def test_a_key_is_splitmix64():
    first_of_seed_0 = 0xE220A8397B1DCDAF  # the published test vector
    assert Draws.keyed(0).keys.tolist() == [first_of_seed_0]


@pytest.mark.parametrize("order", ORDERS)
def test_the_order_and_its_tables_for_a_seed_are_fixed(people, order):
    options = {"repeat_factor": {"threshold": 0.3}, "identity": {"instances": 2}}.get(order, {})
    with Loader(config(people, 8, seed=7, order={"type": order, **options})) as loader:
        steps = [(batch.indices.tolist(), batch.extras) for batch in loader.steps(8)]
    assert (steps[0][0], fingerprint(steps)) == ORDERS[order]


def test_aspect_groups_and_substitutes_for_a_seed_are_fixed(own_photos, tmp_path):
    (tmp_path / "photos/a/01.jpg").write_bytes(b"")
    order = {"type": "shuffle", "group_by_aspect": True}
    with pytest.warns(UserWarning, match="stands in"):
        batches = epoch(config(own_photos, 7, seed=7, order=order, on_error="substitute"))
    assert [batch.indices.tolist() for batch in batches] == [
        [0, 6, 9, 15, 18, 3, 12],
        [5, 20, 17, 11, 13, 10, 7],
        [5, 14, 19, 8, 2, 4, 16],
    ]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_geometry_drawn_for_a_seed_is_fixed(tmp_path, transform):
    source = npz(tmp_path, noise(16, 240, 320, 3))
    (batch,) = epoch(config(source, 16, seed=7, transforms=[yaml.safe_load(transform)]))
    corners = [batch.to_original(i, [[1, 2, 5, 9]]).round(2) for i in range(16)]
    assert fingerprint([batch.sizes, corners]) == TRANSFORMS[transform]


def test_the_colours_and_erasures_drawn_for_a_seed_are_fixed(tmp_path):
    source = npz(tmp_path, np.full((6, 16, 16, 3), 100, np.uint8))
    transforms = [{"type": "color_jitter", "brightness": 0.5}, {"type": "erase", "chance": 0.7}]
    (batch,) = epoch(config(source, 6, seed=7, transforms=transforms, output={"dtype": "uint8"}))
    assert [(int(image.max()), int((image[0] == 0).sum())) for image in batch.images] == [
        (134, 0),
        (136, 50),
        (132, 0),
        (140, 0),
        (111, 52),
        (102, 0),
    ]


def test_a_checkpoint_of_format_1_opens(people):
    transforms = [{"type": "random_crop", "size": 8, "padding": 2}, {"type": "flip"}]
    with Loader(config(people, 8, seed=7, order={"type": "shuffle"}, transforms=transforms)) as loader:
        loader.load_state_dict(json.loads(CHECKPOINT))
        batch = next(iter(loader))
    assert (batch.epoch, batch.step, batch.indices.tolist()) == (1, 1, [2, 8, 0, 19, 20, 11, 1, 16])


def test_the_seeds_of_users_code_are_fixed():
    python, numpy = epoch(config(python_source("Random"), 2, seed=7))[1]
    assert [*python.round(4), *numpy.round(4)] == [0.3676, 0.0495, 0.9332, 0.1326]
