"""Each operation against the library that defines it, and the distributions of what is drawn."""

from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image

from prefetch import Loader, Sample
from prefetch.sampling.draws import Draws
from prefetch.workers.transforms import policies
from tests.kit import RAW, config, noise, npz, whole

with_libraries = pytest.mark.slow


@pytest.fixture(scope="module")
def photo(data):
    file = sorted((data / "coco/val2017").iterdir())[1]
    return np.array(Image.open(file).convert("RGB").resize((200, 160), Image.Resampling.BICUBIC))


@pytest.fixture
def ours(photo):
    return lambda *transforms: (
        whole({"type": "python", "factory": lambda: [Sample(photo)]}, transforms=transforms, output=RAW)
        .images[0]
        .astype(int)
    )


@pytest.fixture
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


def through(function, photo):
    import torch

    return function(torch.from_numpy(photo).permute(2, 0, 1)).permute(1, 2, 0).numpy()


def distance(first, second):
    """Kolmogorov and Smirnov's, between two samples. From one distribution, 2,000 each give under 0.06."""
    both = np.concatenate([first, second])
    first, second = (np.searchsorted(np.sort(one), both, side="right") / len(one) for one in (first, second))
    return abs(first - second).max()


@with_libraries
def test_fixed_transforms_agree_with_torchvision(ours, photo, v2):
    functions, linear = v2.functional, v2.InterpolationMode.BILINEAR
    affine = {"degrees": [20, 20], "translate": [0.1, 0.1], "scale": [0.8, 0.8], "shear": [10, 10], "fill": 0}
    for transform, theirs, tolerance in [
        ({"type": "affine", **affine}, lambda x: functions.affine(x, -20, [20, 16], 0.8, [10, 10], linear), 1),
        ({"type": "blur", "sigma": 1.5, "kernel": 9}, v2.GaussianBlur(9, 1.5), 1),
        ({"type": "grayscale"}, v2.Grayscale(3), 1),
        ({"type": "solarize", "threshold": 100}, v2.RandomSolarize(100, 1), 0),
        ({"type": "pad", "padding": [1, 2, 3, 4], "fill": 7}, v2.Pad([1, 2, 3, 4], 7), 0),
        ({"type": "pad", "padding": [1, 2]}, v2.Pad([1, 2]), 0),
    ]:
        assert abs(ours(transform) - through(theirs, photo)).max() <= tolerance, transform


@with_libraries
def test_fixed_transforms_agree_with_albumentations(ours, photo):
    library = pytest.importorskip("albumentations")
    assert np.array_equal(
        ours({"type": "pad", "size": [171, 100]}), library.PadIfNeeded(171, 100)(image=photo)["image"]
    )
    for quarters in range(4):
        assert np.array_equal(
            ours({"type": "rotate90", "quarters": [quarters]}), library.RandomRotate90().apply(photo, quarters)
        )
    assert (
        abs(ours({"type": "affine", "degrees": [30, 30]}) - library.Rotate((30, 30), p=1)(image=photo)["image"]).mean()
        < 0.3
    )


def only(monkeypatch, table, name, strength):
    """Makes a policy apply this one operation."""
    monkeypatch.setattr(policies, "_drawn", lambda _, __, draft, ___: [table[name](strength, 200, 160)])


@with_libraries
@pytest.mark.parametrize(
    ("table", "kind"),
    [(policies.TORCHVISION, "RandAugment"), (policies.TRIVIAL, "TrivialAugmentWide")],
    ids=["rand", "trivial"],
)
def test_each_operation_is_torchvisions_within_two_levels(ours, photo, v2, monkeypatch, table, kind):
    policy = getattr(v2, kind)()
    theirs = {name.lower(): (name, *entry) for name, entry in policy._AUGMENTATION_SPACE.items()}
    assert sorted(theirs) == sorted(name.replace("_", "") for name in table)
    for name in table:
        for step in (9, -22):
            their_name, magnitudes, is_signed = theirs[name.replace("_", "")]
            values = magnitudes(31, 160, 200)
            magnitude = 0 if values is None else float(values[abs(step)]) * (-1 if is_signed and step < 0 else 1)
            if name == "solarize":  # its table is float32, whose last bit depends on the processor
                magnitude = round(magnitude * 510) / 510
            arguments = their_name, magnitude, policy.interpolation, policy._fill
            expected = through(lambda image, own=arguments: policy._apply_image_or_video_transform(image, *own), photo)
            only(monkeypatch, table, name, step / 30)
            # A shear can put a column's centres exactly between two pixels.
            assert np.mean(abs(ours({"type": "trivial_augment"}) - expected) > 2) < (
                0.05 if "shear" in name else 0.001
            ), name


@with_libraries
def test_each_operation_is_timms_within_a_level_on_average(ours, photo, monkeypatch):
    timm = pytest.importorskip("timm.data.auto_augment")
    theirs = {
        name.lower().replace("increasing", "").removesuffix("rel"): name for name in timm._RAND_INCREASING_TRANSFORMS
    }
    assert sorted(theirs) == sorted(name.replace("_", "") for name in policies.TIMM)
    monkeypatch.setattr(timm, "_randomly_negate", lambda value: value)
    options = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BILINEAR}
    for name in policies.TIMM:
        expected = timm.AugmentOp(theirs[name.replace("_", "")], 1, 7, options)(Image.fromarray(photo))
        only(monkeypatch, policies.TIMM, name, -0.7 if "translate" in name else 0.7)  # either sign is as likely
        errors = abs(
            ours({"type": "trivial_augment", "interpolation": "linear", "fill": [124, 116, 104]}) - np.asarray(expected)
        )
        assert errors.mean() < 1 and np.percentile(errors, 98) <= 2, name


@pytest.mark.parametrize(
    "transform", [{"type": "random_resized_crop", "size": 224}, {"type": "random_resized_crop", "size": 96}], ids=str
)
def test_cubic_is_close_to_pillows_bicubic(coco, transform):
    batch = whole(coco, transforms=[transform | {"interpolation": "cubic"}], output=RAW)
    size, figures = batch.images.shape[2:0:-1], []
    for i, name in enumerate(batch.names):
        crop = batch.to_original(i, [0, 0, *size])[0].round().astype(int).tolist()
        theirs = Image.open(f"{coco['images']}/{name}").convert("RGB").crop(crop).resize(size, Image.Resampling.BICUBIC)
        figures.append(cv2.PSNR(np.asarray(theirs), batch.images[i]))
    assert np.median(figures) >= 45 and min(figures) >= 30


@pytest.mark.parametrize("alpha", [0.05, 0.2, 1, 32])
def test_shares_have_the_beta_distribution(alpha):
    expected = np.random.default_rng(0).beta(alpha, alpha, 20_000)
    assert distance(Draws.keyed(np.arange(20_000)).beta(alpha).round(9), expected.round(9)) < 0.02


def test_normal_numbers_are_normal():
    assert distance(Draws.keyed(np.arange(20_000)).normal(1)[:, 0], np.random.default_rng(0).normal(size=20_000)) < 0.02


def many(source, *transforms):
    return next(iter(Loader(config(source, 2000, transforms=transforms, output=RAW, tail="wrap"))))


def test_an_affines_parameters_are_uniform_in_their_ranges(tmp_path):
    batch = many(
        npz(tmp_path, noise(1, 10, 20)), {"type": "affine", "degrees": 30, "scale": 0.2, "translate": [0, 0.1]}
    )
    matrices, uniform = batch._mapping.matrices, np.linspace(0, 1, 2000)
    assert distance(np.degrees(np.arctan2(matrices[:, 0, 1], matrices[:, 0, 0])), 60 * uniform - 30) < 0.04
    assert distance(batch.scales[:, 0], 0.8 + 0.4 * uniform) < 0.04
    assert distance((matrices @ (10, 5, 1))[:, 0], 10 + 2 * uniform) < 0.04


@pytest.mark.parametrize(
    ("style", "table", "chance"),
    [("torchvision", policies.TORCHVISION, 1), ("timm", policies.TIMM, 0.5)],
    ids=["tv", "timm"],
)
def test_rand_augment_draws_operations_evenly_and_magnitudes_normally(tmp_path, monkeypatch, style, table, chance):
    drawn = []
    for name in table:
        monkeypatch.setitem(table, name, lambda strength, *_, name=name: (name, strength))
    monkeypatch.setattr(policies, "with_operations", lambda draft, operations, *_: drawn.extend(operations) or draft)
    many(npz(tmp_path, noise(1, 4, 4)), {"type": "rand_augment", "style": style, "magnitude_std": 1})
    names, strengths = zip(*filter(None, drawn), strict=True)
    assert len(names) / 4000 == pytest.approx(chance, abs=0.03)
    assert (
        sum((count - len(names) / len(table)) ** 2 for count in Counter(names).values()) * len(table) / len(names) < 36
    )
    random, most = np.random.default_rng(0), 10 if style == "timm" else 30
    assert distance(strengths, (random.normal(9, 1, 9000) / most).clip(0, 1) * random.choice([-1, 1], 9000)) < 0.04


@with_libraries
def test_zoom_out_iou_crop_and_cutmix_draw_as_torchvision_does(v2):
    import torch
    from torchvision import tv_tensors

    torch.manual_seed(0)
    image, boxes = torch.zeros(3, 40, 60, dtype=torch.uint8), [[5, 5, 30, 30], [28, 10, 55, 38], [40, 2, 46, 9]]
    inputs = [image, tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(40, 60), dtype=torch.float32)]
    samples = type("Two", (list,), {"classes": ["a", "b"]})(Sample(noise(40, 60), label, boxes) for label in (0, 1))
    source = {"type": "python", "factory": lambda: samples}

    def starts(batch):
        return -batch._mapping.matrices[:, 0, 2]

    batch, theirs = (
        many(source, {"type": "zoom_out"}),
        np.array([v2.RandomZoomOut().make_params(inputs)["padding"] for _ in range(2000)]),
    )
    assert (
        distance(-starts(batch), theirs[:, 0]) < 0.06
        and distance(batch.sizes[:, 0], 40 + theirs[:, 1] + theirs[:, 3]) < 0.06
    )
    batch, theirs = many(source, {"type": "iou_crop"}), [v2.RandomIoUCrop().make_params(inputs) for _ in range(2000)]
    assert distance(starts(batch), [one.get("left", 0) for one in theirs]) < 0.06
    assert distance(batch.sizes[:, 0], [one.get("height", 40) for one in theirs]) < 0.06
    assert (
        distance(
            [len(one["boxes"]) for one in batch.targets],
            [int(sum(one.get("is_within_crop_area", [3]))) for one in theirs],
        )
        < 0.06
    )
    batch, theirs = many(source, {"type": "cutmix", "alpha": 0.7}), v2.CutMix(alpha=0.7)
    shares = [theirs.make_params([image])["lam_adjusted"] for _ in range(2000)]
    assert distance(batch.soft_labels[np.arange(2000), batch.labels], np.float32(shares)) < 0.06


def test_with_per_step_all_ranks_draw_one_size_and_steps_differ(tmp_path):
    settings = config(
        npz(tmp_path, noise(8, 8, 8)), transforms=[{"type": "resize", "short_edge": [4, 6, 9], "per": "step"}]
    )
    steps = zip(*(Loader(settings, rank=rank, world_size=2).steps(60) for rank in range(2)), strict=True)
    sizes = Counter(tuple(np.unique([batch.sizes for batch in step])) for step in steps)
    assert sizes.keys() == {(4,), (6,), (9,)} and min(sizes.values()) > 10
