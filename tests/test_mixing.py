"""What takes more than one sample, or gives more than one: mixing, repeats, views and recent partners."""

from pathlib import Path

import numpy as np
import pytest

from prefetch import ConfigError, Loader, SampleError
from tests.kit import RAW, config, each_sample, epoch, fingerprint, npz, take, undisturbed, whole
from tests.test_geometry import painted  # noqa: F401 (a fixture)

SHUFFLE = {"type": "shuffle"}


@pytest.fixture
def greys(tmp_path):
    """Sample i has the label i and the level 30 i."""
    return npz(
        tmp_path, np.full((7, 20, 30), 30, np.uint8) * np.arange(7, dtype=np.uint8)[:, None, None], labels=np.arange(7)
    )


def decodes_a_sample(settings, steps):
    with Loader(settings) as loader:
        take(loader, steps)
        figures = loader.stats()["streams"]["train"]
    return figures["decodes"] / figures["images"]


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_soft_labels_are_the_shares_of_the_two_neighbours(greys, kind):
    batch = whole(greys, transforms=[{"type": kind}], output=RAW)
    assert batch.images.mean(axis=(1, 2, 3)) == pytest.approx(batch.soft_labels @ (30 * np.arange(7)), abs=0.51)
    assert [np.flatnonzero(row).tolist() for row in batch.soft_labels] == [
        [0, 1],
        [0, 1],
        [2, 3],
        [2, 3],
        [4, 5],
        [4, 5],
        [6],
    ]
    assert batch.soft_labels.sum(axis=1) == pytest.approx(1) and batch.labels.tolist() == list(range(7))


def test_labels_are_smoothed_with_and_without_mixing(greys):
    assert whole(greys).soft_labels is None
    for transforms in ([], [{"type": "mixup"}]):
        plain, smooth = (
            whole(greys, transforms=transforms, output={"label_smoothing": share}) for share in (1e-9, 0.07)
        )
        assert smooth.soft_labels == pytest.approx(plain.soft_labels * 0.93 + 0.01, abs=1e-6)


@pytest.mark.parametrize("tail", ["short", "pad", "wrap"])
def test_partners_do_not_depend_on_where_the_shards_are_cut(greys, tail):
    settings = config(greys, 3, transforms=[{"type": "mixup", "chance": 0.8}], order=SHUFFLE, tail=tail)
    steps = zip(*(Loader(settings, rank=rank, world_size=3).steps(6) for rank in range(3)), strict=True)
    assert each_sample(batch for step in steps for batch in step) == each_sample(Loader(settings).steps(6))


@pytest.mark.parametrize("kind", ["cutmix", "copy_paste"])
def test_what_is_pasted_brings_its_objects_and_cuts_those_that_it_hides(painted, kind):  # noqa: F811
    transforms = [
        {"type": "random_crop", "size": 120, "padding": 20},
        {"type": "flip", "vertical": 0.5},
        {"type": kind},
    ]
    with Loader(config(painted, transforms=transforms, output=RAW)) as loader:
        samples = [pair for batch in loader.steps(8) for pair in zip(batch.images, batch.targets, strict=True)]
    for image, target in samples:
        assert target["masks"].sum(axis=0).max() == 1 and len({len(column) for column in target.values()}) == 1
        for colour in range(3):
            assert np.array_equal(target["masks"][target["labels"] == colour].any(axis=0), image[..., colour] > 0)
        for box, (rows, columns) in zip(target["boxes"], map(np.nonzero, target["masks"]), strict=True):
            assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert max(len(target["boxes"]) for _, target in samples) > 4


def test_mixup_joins_objects_and_stretches_a_partner_of_another_size(shapes):
    plain, mixed = (whole(shapes, transforms=transforms) for transforms in ([], [{"type": "mixup"}]))
    stretch = np.tile((plain.sizes[0] / plain.sizes[1])[::-1], 2)
    expected = np.concatenate([plain.targets[0]["boxes"], plain.targets[1]["boxes"] * stretch])
    assert mixed.targets[0]["boxes"] == pytest.approx(expected, abs=1e-3) and mixed.soft_labels is None
    with pytest.raises(SampleError, match="copy_paste needs masks"):
        whole(shapes, transforms=[{"type": "copy_paste"}])


@pytest.mark.parametrize("keys", [{"tail": "drop"}, {"tail": "wrap"}], ids=str)
def test_repeats_stand_side_by_side_within_a_step_with_draws_of_their_own(photos, keys):
    order = SHUFFLE | {"repeats": 3}
    settings = config(photos, 8, order=order, transforms=[{"type": "random_resized_crop", "size": 80}], **keys)
    for batch in Loader(settings).steps(2):
        assert batch.indices.tolist() == batch.indices[::3].repeat([3, 3, 2]).tolist() and len(set(batch.indices)) == 3
        assert len(set(map(fingerprint, batch.images))) == 8
    assert decodes_a_sample(settings, 2) == 3 / 8 and len(Loader(settings)) == len(Loader(config(photos, 8, **keys)))


def test_repeats_are_not_mixed_with_their_own_copies(photos):
    crop = {"type": "center_crop", "size": 32}
    settings = config(photos, 6, order=SHUFFLE | {"repeats": 3}, transforms=[crop, {"type": "mixup"}])
    for batch in Loader(settings).steps(2):
        assert batch.indices.tolist() == batch.indices[:2].tolist() * 3 and len(set(batch.indices)) == 2
    assert decodes_a_sample(settings, 2) == 1 / 3


def test_views_come_from_one_decode_and_each_has_its_own_targets(painted):  # noqa: F811
    def crops(count, size):
        return {"count": count, "transforms": [{"type": "random_crop", "size": size}]}

    settings = config(painted, views={"global": crops(2, 100), "local": crops(3, 40)}, output=RAW)
    (batch,), original = epoch(settings), whole(painted, output=RAW).images[0]
    assert {name: [view.images.shape[1] for view in own] for name, own in batch.views.items()} == {
        "global": [100] * 2,
        "local": [40] * 3,
    }
    views = [*batch.views["global"], *batch.views["local"]]
    assert batch.images is views[0].images and len({fingerprint(view.images) for view in views}) == 5
    for view in views:
        for i, (image, target) in enumerate(zip(view.images, view.targets, strict=True)):
            x1, y1, x2, y2 = view.to_original(i, [0, 0, *image.shape[:2]])[0].astype(int)
            assert np.array_equal(image, original[y1:y2, x1:x2])
            assert np.array_equal(target["masks"].any(axis=0), image.any(axis=2))
    assert decodes_a_sample(settings, 1) == 1
    with pytest.raises(ConfigError, match="mixup cannot be in a view"):
        Loader(config(painted, views={"a": {"transforms": [{"type": "mixup"}]}}))


@pytest.mark.slow
def test_views_and_soft_labels_arrive_as_tensors(photos):
    torch = pytest.importorskip("torch")
    from prefetch.torch import Loader

    stream = {"transforms": [{"type": "resize", "size": 32}, {"type": "mixup"}], "views": {"a": {"count": 2}}}
    batch = next(iter(Loader(config(photos, output={"dtype": "uint8"}, **stream), normalize="imagenet"))).to("cpu")
    expected = torch.from_numpy(epoch(config(photos, output={"normalize": "imagenet"}, **stream))[0].images)
    assert all(torch.allclose(view.images, expected, atol=1e-5) for view in (batch, *batch.views["a"]))
    assert batch.views["a"][1].soft_labels.shape == torch.Size([4, 3])


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.slow
def test_a_mosaic_of_recent_samples_decodes_about_one_picture_a_sample(photos, tmp_path, workers):
    files = sorted(Path(photos["path"]).glob("*/*")) * 30
    (tmp_path / "list.txt").write_text("\n".join(map(str, files)))
    source = {"type": "list", "path": str(tmp_path / "list.txt")}
    settings = config(source, 8, workers, order=SHUFFLE, transforms=[{"type": "mosaic", "size": 96, "recent": 32}])
    assert decodes_a_sample(settings, 60) < 1.2
    loader = Loader(settings)
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "step": 9})  # so that all partners are missed
    steps = len(loader)
    assert take(loader, 2) == undisturbed(settings, steps + 11)[steps + 9 :]
