"""The code in the README and in the manual, run as it stands, on the presets as they stand."""

import json
import re
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from msgspec.inspect import type_info
from PIL import Image

from prefetch import Loader
from prefetch.config.loading import load_config
from prefetch.config.parts import SourcePart, TransformPart, built_in
from prefetch.config.streams import Config
from prefetch.system.pickling import Pickled
from tests.kit import PREFETCHD, ROOT, cli, config, fingerprint, noise, run
from tests.yolo_shapes import as_yolo

REFERENCE_PAGES = (
    "config",
    "sources",
    "labels",
    "splits",
    "maps",
    "tiles",
    "video",
    "deep",
    "orders",
    "transforms",
    "output",
    "cache",
    "extending",
)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def follow(heading, *presets, page="docs/recipes.md", **names):
    """Saves the section's modules and runs its programs. Gives the arguments of each `train_step`."""
    for preset in presets:
        Path(f"{preset}.yaml").write_text(cli("init", preset).out)
    section, steps = (ROOT / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0], []
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        if module := re.match(r"# (\w+\.py)\n", code):
            Path(module[1]).write_text(code)
        else:
            exec(code, {"train_step": lambda *arguments: steps.append(arguments), **names})
    return steps


@pytest.fixture
def like_coco(shapes):
    Path("annotations").mkdir()
    for split in ("train2017", "val2017"):
        Path(split).symlink_to(shapes["images"])
        shutil.copy(shapes["annotations"], f"annotations/instances_{split}.json")
    return json.loads(Path(shapes["annotations"]).read_text())["annotations"]


@pytest.mark.slow
def test_detection_results_are_in_the_datasets_own_terms(like_coco):
    def evaluate(batch):
        return [target | {"scores": np.ones(len(target["boxes"]))} for target in batch.targets]

    follow("Detection", "detection", evaluate=evaluate)
    for result, truth in zip(json.loads(Path("results.json").read_text()), like_coco, strict=True):
        assert (result["image_id"], result["category_id"]) == (truth["image_id"], truth["category_id"])
        assert result["bbox"] == pytest.approx(truth["bbox"], abs=0.01)


def test_yolos_table_points_at_the_objects():
    Path("data.yaml").write_text("{train: images, val: images, names: [white]}")
    Path("images").mkdir()
    for number in range(16):
        Image.fromarray(np.pad(np.full((20, 20), 255, np.uint8), [(10, 10), (30, 30)])).save(f"images/{number}.png")
        Path(f"images/{number}.txt").write_text("0 0.5 0.5 0.25 0.5")
    ((images, table),) = follow("YOLO's targets", "yolo")
    large = table[(table[:, 4:] > 0.02).all(axis=1)]
    assert len(large) >= 16 and not table[:, 1].any()
    assert all(images[int(i), :, int(y * 640), int(x * 640)].min() > 0.55 for i, _, x, y, _, _ in large)


def write_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)


def test_hdf5_gives_endless_one_hot_batches():
    labels = np.arange(100) % 5
    write_hdf5("train.h5", images=np.tile(labels.astype(np.uint8)[:, None, None, None], (8, 8, 3)), labels=labels + 1)
    shutil.copy("train.h5", "val.h5")
    steps = follow("Classification from HDF5", "hdf5")
    assert len(steps) == 100 and {one_hot.shape for _, one_hot in steps} == {(64, 5)}
    assert all((np.rint(images[:, 0, 0, 0] * 255) == one_hot.argmax(axis=1)).all() for images, one_hot in steps)


def test_reid_gives_identities_with_their_pairs_and_an_ordered_evaluation():
    who, names = np.arange(128) // 4, [f"{n}.jpg" for n in range(128)]
    columns = {"image_data": noise(128, 16, 8, 3), "cid": who % 3, "id": np.arange(128), "image_name": names}
    write_hdf5("train.h5", label=who, pid=who, **columns)
    write_hdf5("test.h5", label=who + 100, pid=who + 100, **columns)
    scored = []
    steps = follow("Re-identification", "reid", evaluate=lambda _, names, pid, cid: scored.extend(names))
    assert len(steps) == 2 and scored == names
    for images, labels, positive, negative in steps:
        assert images.shape == (64, 3, 256, 128) and (len(positive), len(negative)) == (16 * 4 * 3, 16 * 4 * 4 * 15)
        assert not np.diff(labels[positive]).any() and np.diff(labels[negative]).all()


def test_cifar_tells_its_shape_and_classes_and_is_normalised():
    records = np.column_stack([np.arange(256, dtype=np.uint8) % 10, noise(256, 3072)])
    with tarfile.open("cifar-10-python.tar.gz", "w:gz") as archive:
        for name in ("data_batch_1.bin", "test_batch.bin"):
            records.tofile(name)
            archive.add(name)
    models = []
    steps = follow("CIFAR and MNIST", "cifar", make_model=lambda *arguments: models.append(arguments))
    centres = np.concatenate([images[:, :, 4:-4, 4:-4] for images, _ in steps])
    assert models == [((3, 32, 32), 10)] and (centres.mean(), centres.std()) == pytest.approx((0, 1), abs=0.02)


def test_cached_features_arrive_beside_their_images(photos):
    Path("train").symlink_to(photos["path"])
    images, points = follow("Preprocess once")[0]
    assert len(points[0]) and np.array_equal(points[0], np.argwhere(images[0].mean(axis=0) > 200))
    assert len(list(Path("cache").iterdir())) == 1


@pytest.mark.slow
def test_a_users_class_and_the_list_source_give_the_same_dicts(photos):
    Path("train.txt").write_text("\n".join(map(str, sorted(Path(photos["path"]).rglob("*.jpg")))))
    (from_class,), (from_list,) = follow("A dataset that does its own work", "python")
    for theirs, ours in zip(from_class, from_list, strict=True):
        assert theirs["imgs"].shape == (8, 3, 240, 320) and theirs.pop("scales") == pytest.approx(ours.pop("scales"))
        assert fingerprint(theirs) == fingerprint(ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "heading", "side"),
    [
        ("extending", "A dataset of Samples", 320),
        ("extending", "A subclass of Transform", 64),
        ("python", "Objects", 224),
    ],
)
def test_the_programs_with_objects_run(photos, page, heading, side):
    Path("train").symlink_to(photos["path"])
    assert follow(heading, page=f"docs/{page}.md", __name__="__main__")[0][0].shape == (8, 3, side, side)


@pytest.mark.slow
def test_the_readmes_trainer_runs(like_coco):
    Path("coco.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    shapes = []
    follow("Train with it", page="README.md", train_step=lambda images, boxes: shapes.append((len(images), len(boxes))))
    assert shapes == [(16, 16)] * 12 * 3


@pytest.fixture
def many_photos(photos):
    for copy in range(13):
        shutil.copytree(photos["path"], f"train/{copy}")
    Path("val").symlink_to("train")


@pytest.mark.slow
def test_imagenet_gives_soft_labels_and_dino_ten_crops(many_photos):
    steps = follow("ImageNet and DINO", "imagenet", "dino")
    assert steps[0][1].shape == (256, 13) and [view.shape[-1] for view in steps[2][0]] == [224] * 2 + [96] * 8


@pytest.mark.slow
def test_the_tutorial_runs():
    pytest.importorskip("torchvision"), pytest.importorskip("pycocotools")
    page = (ROOT / "docs/tutorial.md").read_text()
    for commands in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        run("sh", "-ec", commands.replace("prefetchd ", f"{shlex.join(PREFETCHD)} "), cwd=".")
    program, names = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    exec(re.sub(r"EPOCHS = \d+", "EPOCHS = 2", program), names)
    assert names["position"]["epoch"] == 2 and names["score"].stats[1] > 0 and Path("batch.png").exists()


@pytest.mark.slow
def test_the_programs_for_inference_run(photos):
    def model(images):
        masks = np.ones((1, *images.shape[2:]), bool)
        return [{"boxes": [[200, 200, 300, 300]], "labels": [1], "scores": [0.9], "masks": masks}] * len(images)

    shutil.copytree(Path(photos["path"], "a"), "cameras/cam1")
    page, names = ROOT / "docs/inference.md", {"model": model}
    for example in yaml_examples(page):
        Path(f"{next(iter(example['streams']))}.yaml").write_text(json.dumps(example | {"runtime": {"workers": 0}}))
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert json.loads(Path("results.json").read_text())[0]["file_name"] == "cam1/00.jpg" and len(names["objects"]) == 7


@pytest.mark.slow
def test_the_programs_for_pytorch_and_its_trainers_run(many_photos, like_coco, demo, monkeypatch):
    lightning, transformers = map(pytest.importorskip, ("lightning", "transformers"))
    torch, ultralytics = map(pytest.importorskip, ("torch", "ultralytics"))

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.gain * batch.images.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    assert follow("convert", page="docs/migrating.md")[0][0].shape == (8, 3, 224, 224) and Path("equal.yaml").exists()
    follow("prefetch.torch.DataLoader", page="docs/migrating.md", dataset=range(9))
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1],
        {"loader": torch.utils.data.DataLoader(range(9))},
    )
    assert follow("A plain loop", "classification", page="docs/frameworks.md")[0][1].shape == (256,)
    follow("Lightning", page="docs/frameworks.md", model=(model := Model()))
    assert model.gain != 1
    small = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=13)
    follow("Hugging Face's Trainer", page="docs/frameworks.md", model=transformers.ResNetForImageClassification(small))
    assert Path("runs/checkpoint-2").exists()
    shutil.copy(as_yolo(demo.parent, Path("shapes").absolute(), 16), "data.yaml")
    monkeypatch.setattr("ultralytics.cfg.TESTS_RUNNING", False)  # or it writes beside its own package
    ultralytics.settings.update(runs_dir=str(Path("runs").absolute()))
    follow("Ultralytics", page="docs/frameworks.md")
    assert list(Path("runs").rglob("last.pt"))


def yaml_examples(page):
    return [yaml.safe_load(code) for code in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]


def config_around(example):
    """Most examples show only the runtime, or a few keys of a stream."""
    stream = {"source": {"type": "folder", "path": "train"}, "batch_size": 8}
    if example.keys() & {"streams", "runtime"}:
        return {"streams": {"train": stream}} | example
    return {"streams": {"train": stream | example}}


def test_every_yaml_example_is_a_valid_config():
    examples = [example for page in ROOT.glob("docs/*.md") for example in yaml_examples(page)]
    configs = [load_config(config_around(example)) for example in examples if "spec" not in example]  # not Kubernetes'
    assert len(configs) > 40


def test_the_example_function_darkens_and_adds_an_extra(photos):
    Path("train").symlink_to(photos["path"])
    follow("A function as a transform", page="docs/extending.md")
    (example,) = [example for example in yaml_examples(ROOT / "docs/extending.md") if "transforms" in example]
    batches = []
    for keys in ({}, example):
        with Loader(config_around(keys) | {"runtime": {"workers": 0}}) as loader:
            batches.append(next(iter(loader)))
    plain, dark = batches
    assert np.array_equal(dark.images, plain.images // 2) and len(dark.extras["mean_level"]) == 8


def test_the_manual_names_every_figure(photos):
    def keys(value):
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return {*(value if isinstance(value, dict) else ()), *(key for item in items for key in keys(item))}

    with Loader(config(photos, workers=1)) as loader:
        next(iter(loader))
        report = loader.stats()
    stages = report["streams"]["train"]["stage_ms"]
    assert keys(report) - {"train", *stages} <= set(re.findall(r"`(\w+)`", (ROOT / "docs/tuning.md").read_text()))


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[bt]*/README.md")]:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)(?!`)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ], anchor


def test_the_reference_names_every_key_and_type():
    page, pending, words = (
        "\n".join((ROOT / f"docs/{name}.md").read_text() for name in REFERENCE_PAGES),
        list(map(type_info, [Config, *built_in(SourcePart).values(), *built_in(TransformPart).values()])),
        set(),
    )
    while pending:
        kind = pending.pop()
        if getattr(kind, "cls", None) is Pickled:  # no config names its keys
            continue
        fields = getattr(kind, "fields", ())
        words |= {field.name for field in fields} | {getattr(kind, "tag", None) or "type"}
        pending += [*(field.type for field in fields), *getattr(kind, "types", ())]
        pending += [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    assert len(words) > 80 and not words - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
