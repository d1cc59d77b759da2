"""`convert`, against the loader that it was given."""

import gzip
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from prefetch import ConfigError
from tests.kit import epoch, fingerprint

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
convert = pytest.importorskip("prefetch.torch").convert
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
datasets, torch_data = torchvision.datasets, torch.utils.data

pytestmark = pytest.mark.slow

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, DEVIATION)]


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    """The 100 COCO photos, in two classes."""
    root = tmp_path_factory.mktemp("classes")
    for split in ("train2017", "val2017"):
        shutil.copytree(data / "coco" / split, root / split)
    return root


@pytest.fixture
def lopsided(tmp_path):
    """A folder with one image. Its red grows to the right, its green downwards, and its blue has stripes."""
    rows, columns = np.indices((32, 32))
    pixels = np.dstack([20 + 7 * columns, 20 + 7 * rows, 60 + 120 * (columns // 4 % 2)]).astype(np.uint8)
    (tmp_path / "class").mkdir()
    Image.fromarray(pixels).save(tmp_path / "class/image.png")
    return tmp_path


def structure(value):
    if isinstance(value, dict):
        return {key: structure(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(structure, value))
    return type(value), getattr(value, "dtype", None), getattr(value, "shape", None)


def levels_apart(dataset, gain=58, **options):
    """The mean difference, after checking that all else is the same. `gain` takes the values to grey levels."""
    loader, runs = torch_data.DataLoader(dataset, **{"batch_size": 16, "shuffle": True, "num_workers": 1} | options), []
    for one in (loader, convert(loader)):
        torch.manual_seed(0)
        runs.append((len(one), list(one)))
    assert runs[0][0] == runs[1][0] and structure(runs[0]) == structure(runs[1])
    pairs = list(zip(runs[0][1], runs[1][1], strict=True))
    assert all(fingerprint(theirs[1]) == fingerprint(ours[1]) for theirs, ours in pairs)
    return gain * np.mean([(ours[0].float() - theirs[0]).abs().mean() for theirs, ours in pairs])


def is_all_ours(report):
    outcomes = [line[37:] for line in report.splitlines() if line.startswith("  ")]
    return outcomes and not any(outcome.startswith(("your own code", "left to")) for outcome in outcomes)


def timms(**options):
    return pytest.importorskip("timm.data").create_transform(224, **options)


def albumentations(steps):
    library = pytest.importorskip("albumentations")
    chain = library.Compose([*steps(library), library.Normalize(), library.ToTensorV2()])
    return lambda image: chain(image=np.array(image))["image"]


DETERMINISTIC = {
    "v1": lambda: v1.Compose([v1.Resize(256), v1.CenterCrop(224), *FINISH]),
    "v2": lambda: v2.Compose(
        [
            v2.ToImage(),
            v2.Resize(90, max_size=120),
            v2.Pad(9),
            v2.CenterCrop(99),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, DEVIATION),
        ]
    ),
    "timm": lambda: timms(interpolation="bicubic"),
    "albumentations": lambda: albumentations(lambda A: [A.Resize(100, 120), A.HorizontalFlip(1), A.CenterCrop(90, 90)]),
    "resized and turned": lambda: albumentations(lambda A: [A.Resize(100, 120), A.Rotate((20, 20), p=1)]),
    "turned and resized": lambda: albumentations(lambda A: [A.Rotate((20, 20), p=1), A.Resize(100, 120)]),
    "resized twice": lambda: albumentations(lambda A: [A.Resize(200, 200), A.Resize(70, 90)]),
    "padded and resized": lambda: v1.Compose([v1.Pad(30, 255), v1.Resize((32, 32)), *FINISH]),
    "turned": lambda: v1.Compose(
        [
            v1.Resize((99, 99)),
            v1.RandomRotation((20, 20)),
            v1.RandomAffine((9, 9), scale=(0.8, 0.8), interpolation=2),
            *FINISH,
        ]
    ),
}


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_chains_agree_within_a_level_and_a_half(folder, capsys, name):
    figure = levels_apart(datasets.ImageFolder(folder, DETERMINISTIC[name]()))
    report = capsys.readouterr().err
    assert figure < 1.5 and is_all_ours(report), (figure, report)


def test_a_pretrained_model_gives_the_same_classes(folder):
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"timm/resnet18.a1_in1k cannot be fetched: {error}")
    for chain in ("v1", "timm"):
        loader = torch_data.DataLoader(datasets.ImageFolder(folder, DETERMINISTIC[chain]()), 25)
        with torch.no_grad():
            theirs, ours = (
                torch.cat([model(images).argmax(1) for images, _ in one]) for one in (loader, convert(loader))
            )
        assert (theirs == ours).sum() >= 98


def test_unknown_steps_and_subclasses_run_in_their_place_and_are_said(folder, capsys):
    class NoFlip(v1.RandomHorizontalFlip):
        def forward(self, image):
            return image.transpose(Image.Transpose.ROTATE_90)

    chain = v1.Compose(
        [v1.Resize((64, 80)), NoFlip(), v1.CenterCrop(60), *FINISH, lambda image: image[:2] * 2, v1.CenterCrop(50)]
    )
    assert levels_apart(datasets.ImageFolder(folder, chain, lambda label: label + 5), 29) < 1.5
    outcomes = [line[37:] for line in capsys.readouterr().err.splitlines() if line.startswith("  ")]
    ours = ["center_crop", "output, from 0 to 1", "output.normalize"]
    assert outcomes == ["resize", "your own code", *ours, "your own code", "left to torchvision"]


def test_random_recipes_are_all_ours_and_keep_their_statistics(folder, lopsided, capsys):
    random.seed(0), np.random.seed(0)  # timm draws from these
    steps = [
        v2.RandomResizedCrop(64),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.GaussianBlur(5),
    ]
    steps += [
        v2.RandomChoice([v2.RandAugment(), v2.TrivialAugmentWide()]),
        v2.RandomSolarize(128, 0.2),
        v2.RandomCrop(64, 4),
    ]
    for chain in (
        v2.Compose([*steps, *FINISH, v2.RandomErasing()]),
        timms(is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25),
    ):
        loader = torch_data.DataLoader(
            torch_data.ConcatDataset([datasets.ImageFolder(folder, chain)] * 2), 50, generator=torch.manual_seed(0)
        )
        theirs, ours = (torch.cat([images for images, _ in one]) for one in (loader, convert(loader)))
        assert abs(ours.mean() - theirs.mean()) < 0.1 and abs(ours.std() - theirs.std()) < 0.1
        assert is_all_ours(capsys.readouterr().err)
        loader = torch_data.DataLoader(torch_data.Subset(datasets.ImageFolder(lopsided, chain), [0] * 400), 100)
        theirs, ours = (measures(torch.cat([images for images, _ in one])) for one in (loader, convert(loader)))
        assert abs(np.mean(ours[:, 0] > ours[:, 3]) - np.mean(theirs[:, 0] > theirs[:, 3])) < 0.1  # are mirrored


def measures(images):
    """Of each image: its colours left, right, above and below, its sharpness, its saturation and its share of black."""
    halves = [*images.chunk(2, dim=3), *images.chunk(2, dim=2)]
    others = images.diff(dim=3).abs(), images.std(dim=1, keepdim=True), (images == 0).float()
    return torch.cat(
        [half.mean((2, 3)) for half in halves] + [one.mean((1, 2, 3))[:, None] for one in others], dim=1
    ).numpy()


def distance(first, second):
    """The largest gap between the two samples' distributions of any measure, beyond a level and a half of rounding."""
    gaps = [
        np.mean(one[:, None] <= one[None], axis=0) - np.mean(other[:, None] <= one[None] + 0.006, axis=0)
        for one, other in ((first, second), (second, first))
    ]
    return max(gap.max() for gap in gaps)


RANDOM = {
    "horizontal flip": lambda: v2.RandomHorizontalFlip(),
    "vertical flip": lambda: v1.RandomVerticalFlip(0.3),
    "resized crop": lambda: v2.RandomResizedCrop(32),
    "padded crop": lambda: v2.RandomCrop(32, 4),
    "jitter": lambda: v2.RandomApply([v2.ColorJitter(0.4)], 0.8),
    "grey": lambda: v2.RandomGrayscale(0.3),
    "blur": lambda: v2.GaussianBlur(5),
    "solarize": lambda: v2.RandomSolarize(128, 0.3),
    "jitter in any order": lambda: v1.ColorJitter((1.5, 2.5), (0.2, 0.6), 0.5),
    "jittered fill": lambda: v2.Compose([v2.Pad(8, 100), v2.ColorJitter(0.6), v2.Resize(32)]),
    "distortion": lambda: v2.RandomPhotometricDistort(p=0.7),
    "shift": lambda: v1.RandomAffine(0, (0.3, 0.1), interpolation=2),
    "timm's flip": lambda: pytest.importorskip("timm.data").create_transform(
        32, is_training=True, scale=(1, 1), ratio=(1, 1), color_jitter=0, separate=True
    )[0],
}


@pytest.mark.parametrize("name", RANDOM)
def test_each_random_step_draws_from_the_librarys_distribution(lopsided, capsys, name):
    def drawn(steps, wrap=lambda loader: loader):
        torch.manual_seed(0), random.seed(0)
        dataset = datasets.ImageFolder(lopsided, v2.Compose([*steps, v1.ToTensor()]))
        loader = torch_data.DataLoader(torch_data.Subset(dataset, [0] * 600), 100)
        return measures(torch.cat([images for images, _ in wrap(loader)]))

    theirs = drawn([RANDOM[name]()])
    assert distance(drawn([RANDOM[name]()], convert), theirs) < 0.12 < 0.2 < distance(drawn([]), theirs)
    assert is_all_ours(capsys.readouterr().err)


ALBUMENTATIONS = {
    "Transpose": lambda A: A.Transpose(),
    "ShiftScaleRotate": lambda A: A.ShiftScaleRotate((0, 0.2), 0.3, (10, 40), p=0.8),
    "HueSaturationValue": lambda A: A.HueSaturationValue((0, 30), (-60, 0), (0, 40), p=0.8),
    "RandomBrightnessContrast": lambda A: A.RandomBrightnessContrast((0, 0.3), (-0.5, 0.1), p=0.8),
    "CoarseDropout": lambda A: A.CoarseDropout((1, 4), (0.2, 0.4), (0.1, 0.2), p=0.8),
    "CoarseDropout in pixels": lambda A: A.CoarseDropout((2, 3), (3, 12), (8, 9), fill=200, p=0.8),
}


@pytest.mark.filterwarnings("ignore:ShiftScaleRotate")
@pytest.mark.parametrize("name", ALBUMENTATIONS)
def test_each_random_step_of_albumentations_draws_from_its_distribution(lopsided, capsys, name):
    library = pytest.importorskip("albumentations")

    def drawn(steps, wrap=lambda loader: loader, seed=None):
        torch.manual_seed(0)
        chain = library.Compose([*steps, library.ToTensorV2()], seed=seed)
        dataset = datasets.ImageFolder(lopsided, lambda image: chain(image=np.array(image))["image"])
        loader = torch_data.DataLoader(torch_data.Subset(dataset, [0] * 600), 100)
        return measures(torch.cat([images / 255 for images, _ in wrap(loader)]))

    theirs = drawn([ALBUMENTATIONS[name](library)], seed=0)
    assert distance(drawn([ALBUMENTATIONS[name](library)], convert), theirs) < 0.12 < 0.2 < distance(drawn([]), theirs)
    assert is_all_ours(capsys.readouterr().err)


@pytest.fixture
def mnist(data, tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for file in data.glob("arrays/t10k*"):
        for split in ("train", "t10k"):
            (raw / file.stem.replace("t10k", split)).write_bytes(gzip.decompress(file.read_bytes()))
    return lambda chain: datasets.MNIST(tmp_path, transform=chain)


def test_arrays_within_subsets_and_concatenations_are_the_same(mnist):
    digits = mnist(v1.Compose([v1.Pad(2), v1.ToTensor(), v1.Normalize((0.13,), (0.31,))]))
    parts = torch_data.ConcatDataset(
        [torch_data.Subset(digits, range(9, 50, 2)), torch_data.Subset(digits, torch.tensor([7, 3]))]
    )
    assert levels_apart(parts, drop_last=True) < 0.001
    assert (
        levels_apart(
            parts, collate_fn=lambda samples: [torch.cat([x for x, _ in samples]), len(samples)], num_workers=0
        )
        < 0.001
    )


def test_a_changed_transform_is_noticed(folder):
    loader = convert(
        torch_data.DataLoader(datasets.ImageFolder(folder, v1.Compose([v1.Resize((9, 9)), *FINISH])), 2, num_workers=1)
    )
    assert next(iter(loader))[0].shape[-1] == 9
    loader.dataset.transform.transforms[0] = v1.Resize((12, 12))
    assert next(iter(loader))[0].shape[-1] == 12


@pytest.mark.parametrize("keys", [None, ["boxes", "labels", "masks"]], ids=str)
def test_coco_with_the_v2_wrapper_keeps_its_targets(coco, keys, tmp_path):
    chain = v2.Compose(
        [
            v2.ToImage(),
            v2.Resize((200, 240)),
            v2.RandomHorizontalFlip(1),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    dataset = datasets.wrap_dataset_for_transforms_v2(
        datasets.CocoDetection(coco["images"], coco["annotations"], transforms=chain), keys
    )
    with_objects = [index for index, image in enumerate(dataset.ids) if dataset.coco.imgToAnns[image]][:12]
    loader = torch_data.DataLoader(
        torch_data.Subset(dataset, with_objects),
        12,
        collate_fn=lambda samples: tuple(zip(*samples, strict=True)),
        num_workers=1,
    )
    (theirs,), (ours,) = loader, convert(loader, tmp_path / "equal.yaml")
    assert structure(ours) == structure(theirs)
    for image, target, own_image, own in zip(*theirs, *ours, strict=True):
        assert (image - own_image).abs().mean() < 1.5 / 255 and torch.allclose(target["boxes"], own["boxes"], atol=0.01)
        assert torch.equal(target["labels"], own["labels"]) and target.get("image_id") == own.get("image_id")
        assert not keys or (target["masks"] != own["masks"]).float().mean() < 0.01
    assert abs(epoch(tmp_path / "equal.yaml")[0].images - torch.stack(ours[0]).numpy()).mean() < 1.5 / 255


def test_the_written_config_gives_the_same_batches(folder, mnist, tmp_path):
    photos = datasets.ImageFolder(folder, DETERMINISTIC["v1"]())
    for dataset in (photos, torch_data.Subset(photos, [70, 3, 5]), torch_data.Subset(mnist(v1.ToTensor()), range(9))):
        images, labels = next(iter(convert(torch_data.DataLoader(dataset, 100), tmp_path / "equal.yaml")))
        (batch,) = epoch(tmp_path / "equal.yaml")
        assert abs(batch.images - images.numpy()).mean() < 0.002 and np.array_equal(batch.labels, labels)
    photos.transform.transforms.insert(0, lambda image: image)
    with pytest.raises(ConfigError, match="cannot name <lambda>"):
        convert(torch_data.DataLoader(photos), tmp_path / "equal.yaml")


@pytest.fixture
def few(folder):
    return lambda *steps: torch_data.Subset(datasets.ImageFolder(folder, v1.Compose(steps)), range(16))


def test_detail_that_a_resize_took_away_does_not_come_back(few):
    assert levels_apart(few(v1.Resize((16, 16)), v1.Resize((99, 99)), v1.RandomSolarize(256), *FINISH)) < 1.5


def test_albumentations_rounds_an_odd_margin_down(few):
    library = pytest.importorskip("albumentations")
    chain = library.Compose([library.Resize(67, 71), library.CenterCrop(64, 64), library.ToTensorV2()])
    assert levels_apart(few(lambda image: chain(image=np.array(image))["image"]), 1) < 1.5


def test_one_trial_that_came_out_grey_does_not_make_all_grey(few):
    steps = v1.Resize((8, 8)), v1.RandomApply([v1.Grayscale()], 0.6), lambda image: image.convert("RGB"), v1.ToTensor()
    for seed in range(4):
        torch.manual_seed(seed)
        images = torch.cat([images for images, _ in convert(torch_data.DataLoader(few(*steps), 16))])
        assert (images[:, 0] != images[:, 1]).any()


def test_labels_that_are_no_class_numbers_are_kept(few):
    dataset = few(v1.Resize((8, 8)), v1.ToTensor())
    dataset.dataset.samples = [(path, label + 0.5) for path, label in dataset.dataset.samples]
    assert levels_apart(dataset) == 0


def test_settings_for_masks_are_honoured(coco):
    mask, image = torchvision.tv_tensors.Mask, torchvision.tv_tensors.Image
    for step in (
        v2.Pad(3, {image: 0, mask: 255}),
        v2.ToDtype({image: torch.float32, mask: torch.int64, "others": None}, True),
    ):
        plain = datasets.CocoDetection(coco["images"], coco["annotations"], transforms=v2.Compose([v2.ToImage(), step]))
        dataset = torch_data.Subset(datasets.wrap_dataset_for_transforms_v2(plain, ("boxes", "masks")), [0])
        ((_, ours),), theirs = next(iter(convert(torch_data.DataLoader(dataset, collate_fn=list)))), dataset[0][1]
        assert ours["masks"].dtype == theirs["masks"].dtype and ours["masks"].max() == theirs["masks"].max()


@pytest.mark.parametrize("later", [[], [lambda image: image + torch.rand(()) + random.random()]], ids=["ours", "user"])
def test_the_draws_do_not_depend_on_the_number_of_workers(few, mnist, later):
    steps = [v1.RandomResizedCrop(8), v1.ToTensor(), *later]
    for dataset in (few(*steps), torch_data.Subset(mnist(v1.Compose(steps)), range(16))):
        runs = []
        for workers in (0, 2):
            loader = convert(torch_data.DataLoader(dataset, 4, num_workers=workers))
            torch.manual_seed(0)
            runs.append([fingerprint(list(loader)) for _ in range(2)] + [torch.rand(()).item()])
        assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_of_the_collate_function_keeps_its_class(few, workers):
    loader = torch_data.DataLoader(few(v1.ToTensor()), 2, num_workers=workers, collate_fn=lambda samples: {}["key"])
    with pytest.raises(KeyError):
        next(iter(convert(loader)))


def test_the_workers_of_a_converted_loader_run_worker_init_fn(few):
    def init(worker):
        torch_data.get_worker_info().dataset.mark = worker

    def collate(samples):
        info = torch_data.get_worker_info()
        return info.dataset.mark == info.id

    loader = torch_data.DataLoader(few(v1.Resize(8)), 2, num_workers=2, collate_fn=collate, worker_init_fn=init)
    assert list(convert(loader)) == [True] * 8


def test_a_seed_gives_the_crops_and_flips_that_release_735f695_gave(lopsided):
    chain = v1.Compose([v1.RandomResizedCrop(8), v1.RandomHorizontalFlip(), v1.RandomCrop(8, 1), v1.PILToTensor()])
    loader = convert(
        torch_data.DataLoader(torch_data.Subset(datasets.ImageFolder(lopsided, chain), [0] * 6), 3, num_workers=1)
    )
    torch.manual_seed(5)
    released = [[176, 93], [145, 166], [128, 96], [105, 116], [107, 155], [154, 164]]
    assert [pixel for images, _ in loader for pixel in images[:, :2, 3, 2].tolist()] == released
