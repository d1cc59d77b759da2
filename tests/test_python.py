"""Configs as objects, and the user's own objects within them."""

import json
import sys
import threading
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml

import prefetch
from prefetch import Config, ConfigError, Loader, Output, Runtime, SampleError, Stream, orders, sources
from prefetch import transforms as T
from prefetch.config.loading import load_config
from prefetch.system.pickling import Pickled
from tests.kit import AUGMENTED, RAW, ROOT, cli, config, fingerprint, run, undisturbed, whole
from tests.test_geometry import painted  # noqa: F401 (a fixture)
from tests.user_code import Half

SCRIPT = """
import os, random, numpy as np
from prefetch import *
from tests.kit import take

NAMES, GAIN = {"a", "b", "c", "d"}, int(os.environ["GAIN"])

class Mine:
    def __len__(self): return 8
    def __getitem__(self, i): return Sample(np.full((9, 9, 3), i + len(NAMES), np.uint8), i)

class Brighter(Transform):
    def __call__(self, image, target): return image + random.randrange(99), target

stream = Stream(Mine(), 4, transforms=[lambda image: image * GAIN, Brighter(), transforms.Flip()])
for workers in (0, 1):
    loader = Loader(Config({"train": stream}, Runtime(workers)))
    print(take(loader, 3), loader.state_dict())
print(loader.stats()["pid"], flush=True)
input()
"""


def test_objects_and_yaml_are_the_same_config(photos, monkeypatch):
    monkeypatch.chdir(Path(photos["path"]).parent)
    stream = Stream(
        source=sources.Folder(Path(photos["path"]).name),
        batch_size=np.int64(4),
        order=orders.Shuffle(group_by_aspect=True),
        transforms=[T.Resize(short_edge=range(96, 129, 16)), T.Flip()],
        output=Output(normalize="imagenet", pad_to_multiple=32),
    )
    assert load_config(stream).streams == load_config(config(photos, **AUGMENTED)).streams
    with Loader(Config({"train": stream}, Runtime(workers=0))) as loader:
        assert list(map(fingerprint, loader.steps(3))) == undisturbed(config(photos, **AUGMENTED), 3)
        assert "21 samples, 5 steps of 4, rank 0 of 1, at epoch 0 step 3; folder(path=/" in repr(loader)
        assert "resize(short_edge=[96, 112, 128]) -> flip() -> float32 CHW>" in repr(loader)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.Flip(2), r"transforms\.0\.horizontal is 2"),
        (T.Letterbox(8, interpolation="lineal"), "Did you mean linear"),
        (Output(), "Subclass prefetch"),
        (threading.Lock().acquire, "cannot be sent to the workers"),
        (object(), "cannot be called"),
    ],
    ids=range(5),
)
def test_a_wrong_object_is_named(photos, transform, message):
    with pytest.raises(ConfigError, match=message):
        Loader(config(photos, transforms=[transform]))


@pytest.mark.slow
def test_a_scripts_classes_and_lambdas_run_in_workers_and_only_equal_ones_share_a_daemon(spawn, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    runs = []
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    for gain in (2, 2, 3):
        monkeypatch.setenv("GAIN", str(gain))
        runs.append(spawn(sys.executable, tmp_path / "train.py"))
    first, same, other = ([one.stdout.readline() for _ in range(3)] for one in runs)
    assert first[0] == first[1] and first == same and first[0] != other[0] and first[2] != other[2]


def test_a_transform_subclass_moves_pixels_and_targets_alike_as_an_object_and_by_name(shapes):
    by_name, as_object = (
        whole(shapes, transforms=[one], output=RAW) for one in ({"type": "tests.user_code:Half", "right": 1}, Half(1))
    )
    plain = whole(shapes, output=RAW)
    (height, width), half = plain.sizes[0], by_name.sizes[0, 1]
    assert fingerprint(by_name) == fingerprint(as_object) and half == width // 2
    assert np.array_equal(by_name.images[0, :height, :half], plain.images[0, :height, half : 2 * half])
    assert by_name.to_original(0, [0, 0, half, height]).tolist() == [[half, 0, 2 * half, height]]


def test_a_function_of_the_image_alone_may_not_leave_boxes_behind(shapes):
    with pytest.raises(SampleError, match="changed its size"):
        whole(shapes, transforms=[lambda image: image[::2]])


def library_transform(name):
    if name == "torchvision":
        v2 = pytest.importorskip("torchvision.transforms.v2")
        return v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(70), v2.SanitizeBoundingBoxes()])
    library = pytest.importorskip("albumentations")
    boxes = library.BboxParams("coco", ["classes"], min_area=4)
    steps = [library.HorizontalFlip(), library.RandomCrop(70, 70)]
    return library.Compose(steps, bbox_params=boxes) if name == "albumentations" else steps[1]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torchvision", "albumentations", "albumentations without Compose"])
def test_a_librarys_transform_moves_every_target_and_is_repeatable(painted, library):  # noqa: F811
    def with_map(image, target):
        return image, target | {"maps": {"red": image[..., 0]}}

    settings = config(painted, 4, 1, transforms=[with_map, library_transform(library)], output=RAW)
    with Loader(settings) as loader:
        batches = list(loader.steps(4))
    assert list(map(fingerprint, batches)) == undisturbed(settings, 4)
    assert len({image.tobytes() for batch in batches for image in batch.images}) > 12
    for batch in batches:
        assert np.array_equal(batch.maps["red"], batch.images[..., 0])
        for image, target in zip(batch.images, batch.targets, strict=True):
            for label, box, mask, ((x, y, seen),) in zip(
                *map(target.get, ("labels", "boxes", "masks", "keypoints")), strict=True
            ):
                rows, columns = np.nonzero(image[..., label])
                assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.01)
                assert np.array_equal(mask, image[..., label] > 0) and (
                    not seen or abs(columns - x).min() + abs(rows - y).min() < 3
                )


@pytest.mark.slow
def test_torchvisions_first_generation_works_on_images_and_is_refused_beside_boxes(photos, shapes):
    crop = pytest.importorskip("torchvision.transforms").CenterCrop(40)
    assert np.array_equal(*(whole(photos, transforms=[one]).images for one in (crop, T.CenterCrop(40))))
    with pytest.raises(SampleError, match=r"torchvision\.transforms\.v2"):
        whole(shapes, transforms=[crop])


def test_show_draws_the_batch(mapped):
    with_maps, without = (np.asarray(whole(source).show()) for source in (mapped, mapped | {"maps": {}}))
    assert with_maps.shape[1] > 1000 and with_maps.std() > 30 and with_maps.shape != without.shape


@pytest.mark.slow
def test_a_notebook_displays_a_batch_once_and_its_classes_work(photos, tmp_path):
    pytest.importorskip("IPython")
    cells = [
        "import prefetch",
        "class Same(prefetch.Transform):\n  def __call__(self, image, target): return image, target",
        f"batch = next(iter(prefetch.Loader(prefetch.Stream({photos}, 4, transforms=[Same()]))))",
        "batch.show()",
        "for _ in range(1): batch.show()",
    ]
    script = f"import IPython\nfor cell in {cells}: IPython.InteractiveShell.instance().run_cell(cell).raise_error()"
    assert run("env", f"IPYTHONDIR={tmp_path}", sys.executable, "-c", script).count("<PIL.Image") == 2


@pytest.mark.slow
def test_a_type_checker_knows_the_arguments_and_the_batch(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "train.py").write_text(
        "from prefetch import *\n"
        "stream = Stream(sources.Folder('a'), 4, transforms=[transforms.Flip(), lambda x: x], cache=Cache('c'))\n"
        "for batch in Loader(stream): reveal_type(batch)\n"
        "transforms.Resize(size='big')  # type: ignore[arg-type]\n"
    )
    assert "prefetch.shard.batch.Batch" in run(
        sys.executable, "-m", "mypy", "--allow-any-generics", tmp_path / "train.py"
    )


def test_the_schema_accepts_every_preset_and_refuses_a_misspelt_key():
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").out))
    for preset in (ROOT / "config").glob("*.yaml"):
        validator.validate(yaml.safe_load(preset.read_text()))
    validator.validate(config({"type": "mine:Source", "any": 1}))
    assert not validator.is_valid(config({"type": "folder", "path": "a"}, transforms=[{"type": "flip", "vertikal": 1}]))


def test_every_type_has_a_class_of_its_name():
    for module in (sources, T, orders):
        assert all(
            getattr(module, name).__struct_config__.tag.title().replace("_", "") == name for name in module.__all__
        )
    assert issubclass(sources.Folder, prefetch.Source) and issubclass(T.Flip, prefetch.Transform)


@pytest.mark.slow
def test_objects_among_the_arguments_reach_the_workers_and_are_told_apart():
    def fold(start):
        rows = np.delete(np.arange(5000), np.s_[start : start + 1000])
        args = {"rows": rows, "step": lambda values: values[::1000]}
        return Loader(config(sources.Python(lambda rows, step: step(rows), args), workers=1))

    first, second = fold(1000), fold(2000)
    assert [next(iter(one)).tolist() for one in (first, second)] == [[0, 2000, 3000, 4000], [0, 1000, 3000, 4000]]


def test_an_object_is_as_it_was_when_the_loader_was_made(photos):
    half = Half(0)
    loader = Loader(config(photos, transforms=[half]))
    half.right = 1
    assert fingerprint(next(iter(loader))) == undisturbed(config(photos, transforms=[Half(0)]), 1)[0]


def test_a_further_parameter_with_a_default_does_not_get_the_target(photos):
    assert whole(photos, transforms=[lambda image, level=7: image * 0 + level]).images.max() == 7


@pytest.mark.slow
def test_a_subclass_of_a_librarys_class_with_a_target_is_the_users_function(shapes):
    class WithTarget(pytest.importorskip("torchvision.transforms").RandomHorizontalFlip):
        def forward(self, image, target):
            return image, target | {"seen": len(target["boxes"])}

    batch = whole(shapes, transforms=[WithTarget()])
    assert batch.extras["seen"] == [len(target["boxes"]) for target in batch.targets]


@pytest.mark.slow
def test_albumentations_objects_differ_by_their_limits_and_not_by_their_generators():
    library = pytest.importorskip("albumentations")
    chains = [library.Compose([library.NoOp()], library.BboxParams("coco", min_area=area)) for area in (0, 0, 9)]
    first, same, other = (Pickled.of(chain).fingerprint for chain in chains)
    assert first == same != other
