"""A dataset that gives `Sample`s has all that a built-in source has."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from prefetch import Batch, ConfigError, DataWarning, Loader, Sample, SampleError
from tests.kit import AUGMENTED, RAW, ROOT, config, epoch, fingerprint, noise, picture, python_source, run, whole


@pytest.fixture
def described(shapes):
    return lambda **more: python_source("Described", images=shapes["images"], annotations=shapes["annotations"], **more)


def own(samples):
    return {"type": "python", "factory": lambda: samples}


@pytest.mark.parametrize("form", ["path", "bytes", "pillow", "array"])
def test_samples_give_the_batches_of_the_built_in_source(shapes, described, form):
    def parts(source):
        with Loader(config(source, **AUGMENTED)) as loader:
            batches = list(loader.steps(2))
        return [
            (b.images, b.names, b.ids, b.scales, [(t["boxes"], t["labels"], t["masks"]) for t in b.targets])
            for b in batches
        ]

    np.testing.assert_equal(parts(described(form=form)), parts(shapes | {"targets": ["boxes", "masks"]}))


def test_samples_are_batched_without_any_transform_and_under_every_tail():
    source = own([Sample(noise(9, 8 + n, 3), n, extras={"n": n}) for n in range(3)])
    first, last = epoch(config(source, 2), rank=1, world_size=2)
    assert (first.images.shape, first.labels.tolist(), first.extras) == ((1, 3, 9, 9), [1], {"n": [1]})
    assert isinstance(last, Batch) and not len(last)
    with Loader(config(source, 4), rank=3, world_size=4) as loader:
        assert isinstance(next(iter(loader)), Batch)
    assert epoch(config(source, 4, tail="pad"))[0].valid.tolist() == [True, True, True, False]


def test_orders_and_statistics_read_what_they_need_from_the_samples(described):
    batch = epoch(config(described(), 8, order={"type": "identity", "instances": 2}))[0]
    assert (batch.labels[::2] == batch.labels[1::2]).all() and len(set(batch.labels)) == 4
    assert len(Loader(config(described(), 1, order={"type": "repeat_factor", "threshold": 1}))) > 50
    images = whole(own([Sample(image) for image in noise(5, 8, 8, 3)]), output={"normalize": "dataset"}).images
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=1e-4)


def test_other_datasets_still_take_no_transforms():
    with pytest.raises(ConfigError, match=r"takes no transforms.*unless it gives prefetch\.Samples"):
        Loader(config(python_source("Numbers"), transforms=[{"type": "flip"}]))


def test_keypoints_swap_sides_by_the_datasets_names():
    class Faces(list):
        keypoint_names = ("left_eye", "right_eye")

    faces = Faces([Sample(noise(10, 20, 3), boxes=[[0, 0, 20, 10]], keypoints=[[[3, 4, 2], [15, 5, 1]]])])
    (target,) = whole(own(faces), transforms=[{"type": "flip", "horizontal": 1}]).targets
    assert target["keypoints"].tolist() == [[[5, 5, 1], [17, 4, 2]]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": np.zeros((3, 9, 9), "f4")}, r"float32 \(3, 9, 9\), and must be numbers, \(H, W, C\)"),
        ({"boxes": [[5, 5, 2, 2]]}, "rows of x1, y1, x2, y2"),
        ({"boxes": [[1, 1, 2, 2]], "labels": [1, 2]}, "1 boxes but 2 labels"),
        ({"labels": [1]}, "own class is `label`"),
        ({"label": 0.5}, "among the extras"),
        ({"label": "cat"}, "not among the dataset's `classes`"),
        ({"masks": np.ones((1, 4, 4))}, r"shape \(4, 4\), and its image \(9, 9\)"),
        ({"maps": {"depth": np.ones((4, 4))}}, "map depth is 4 wide"),
        ({"image": "absent.jpg"}, r"absent\.jpg: it cannot be read"),
    ],
    ids=range(9),
)
def test_a_wrong_sample_is_named_with_its_cause(fields, message):
    with pytest.raises(SampleError, match=message):
        whole(own([Sample(**{"image": noise(9, 9, 3)} | fields)]))


def test_a_damaged_file_gets_a_substitute_and_an_edited_one_is_not_served_from_the_cache(tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(2)]
    files[1].write_bytes(b"")
    for transforms in ([], [{"type": "materialize"}]):
        stream = {"transforms": transforms, "output": RAW, "cache": {"path": str(tmp_path / "cache")}}
        for width in (40, 41):
            pixels = picture(files[0], width)
            with pytest.warns(DataWarning, match=r"1\.png: .*stands in"):
                (batch,) = epoch(config(own(list(map(Sample, files))), 2, on_error="substitute", tail="drop", **stream))
            assert np.array_equal(batch.images, [pixels] * 2)


def test_a_source_subclass_is_named_in_a_config_and_gets_checked_arguments(photos, monkeypatch):
    monkeypatch.chdir(photos["path"])
    listed = {"type": "tests.user_code:Listed", "path": "."}
    ours, theirs = whole(listed, **AUGMENTED | {"tail": "short"}), whole(photos, **AUGMENTED | {"tail": "short"})
    assert fingerprint([ours.images, ours.labels]) == fingerprint([theirs.images, theirs.labels])
    assert Loader(config(listed)).classes == ["a", "b", "c"]
    for keys, message in (({"evry": 2}, "Did you mean every"), ({"every": "x"}, "every is 'x'")):
        with pytest.raises(ConfigError, match=message):
            whole(listed | keys)


@pytest.mark.slow
def test_the_labelme_example_reads_its_shapes(tmp_path):
    shapes = [
        {"label": "dog", "shape_type": "rectangle", "points": [[30, 20], [10, 5]]},
        {"label": "cat", "shape_type": "circle", "points": [[20, 15], [26, 23]]},
        {"label": "dog", "points": [[0, 0], [8, 0], [0, 8]]},
    ]
    picture(tmp_path / "images/a.jpg")
    for name, own_shapes in (("a", shapes), ("b", [])):
        (tmp_path / f"{name}.json").write_text(json.dumps({"imagePath": "images\\a.jpg", "shapes": own_shapes}))
    full, empty = whole({"type": "examples.labelme:LabelMe", "path": str(tmp_path)}).targets
    assert full["boxes"].round().tolist() == [[10, 5, 30, 20], [10, 5, 30, 25], [0, 0, 8, 8]]
    assert full["labels"].tolist() == [1, 0, 1] and empty["masks"].shape == (0, 30, 40)
    assert full["masks"].sum(axis=(1, 2)).tolist() == pytest.approx([300, 314, 32], abs=5)
    run(sys.executable, ROOT / "examples/labelme.py", tmp_path, cwd=tmp_path)
    assert Image.open(tmp_path / "labelme.png").width > 1000
    assert len((ROOT / "examples/labelme.py").read_text().splitlines()) < 50


def test_classes_are_numbered_by_the_reference_stream():
    class Pets(list):
        classes = ("cat", "dog")

    class Dogs(list):
        classes = ("dog",)

    settings = config(Pets([Sample(noise(9, 9), "cat")]))
    settings["streams"]["val"] = {"source": Dogs([Sample(noise(9, 9), "dog"), Sample(noise(9, 9), 0)]), "batch_size": 2}
    for stream in settings["streams"].values():
        stream["source"] = own(stream["source"])
    assert epoch(settings, "val")[0].labels.tolist() == [1, 1]


def test_a_sample_without_objects_passes_a_function():
    empty = Sample(noise(9, 9, 3), boxes=[], labels=[], masks=[], keypoints=[])
    assert whole(own([empty]), transforms=[lambda image: image]).targets[0]["masks"].shape == (0, 9, 9)


def test_settings_for_a_map_that_the_samples_lack_are_refused():
    source = own([Sample(noise(9, 9), maps={"mask": noise(9, 9)})])
    with pytest.raises(SampleError, match=r"settings for the map mark, and the sample has \['mask'\]"):
        whole(source | {"maps": {"mark": {"ignore": 0}}})
    with pytest.raises(ConfigError, match="no path or suffix here"):
        whole(source | {"maps": {"mask": {"path": "masks"}}})


def test_a_checkpoint_notices_another_listing(own_photos, tmp_path):
    settings = config({"type": "tests.user_code:Listed", "path": own_photos["path"]})
    state = Loader(settings).state_dict()
    (tmp_path / "photos/a/00.jpg").rename(tmp_path / "photos/a/99.jpg")
    with pytest.raises(ConfigError, match=r"data\.hash"):
        Loader(settings).load_state_dict(state)


def test_an_empty_shard_has_the_labels_and_maps_that_the_others_have():
    maps = {"mask": np.zeros((8, 8), np.uint8), "depth": np.ones((8, 8), np.float32)}
    settings = config(own([Sample(noise(8, 8, 3), 1, maps=maps)]), 2, tail="short", output=RAW)
    (full,), (empty,) = (epoch(settings, rank=rank, world_size=2) for rank in range(2))
    assert (len(full), len(empty), empty.labels.dtype) == (1, 0, full.labels.dtype)
    assert {name: one.dtype for name, one in empty.maps.items()} == {name: one.dtype for name, one in full.maps.items()}
