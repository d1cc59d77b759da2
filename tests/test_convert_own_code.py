"""`convert` on datasets of the user's own: whatever their code does, it gives what it gave."""

import copy
import io
import multiprocessing
import os
import pickle
import random
import threading
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps

from prefetch import ConfigError
from prefetch.ipc.keeper_connection import picture_cache_size
from tests.kit import TORCHRUN, fingerprint, free_port, noise, run

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
convert = pytest.importorskip("prefetch.torch").convert
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
F, torch_data, tv_tensors = v1.functional, torch.utils.data, torchvision.tv_tensors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(deprecated|copy construct|not writable)")]

NORMALIZE = v1.Normalize((0.5, 0.4, 0.3), (0.25, 0.25, 0.25))
PLAIN = v1.Compose([v1.Resize((48, 64)), v1.CenterCrop(40), v1.ToTensor(), NORMALIZE])
RANDOM = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()])


class Own(torch_data.Dataset):
    def __init__(self, paths, get):
        self.paths, self.get = paths, get

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.get(self.paths[index])


@pytest.fixture(scope="module")
def paths(photos):
    return sorted(map(str, Path(photos["path"]).glob("*/*.jpg")))[:8]


def rgb(path):
    return Image.open(path).convert("RGB")


def assert_alike(ours, theirs, where="batch"):
    """The same types and structure, and pixels within 1.5 grey levels."""
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_alike(*pair, f"{where}[{place}]")
    elif isinstance(theirs, torch.Tensor | np.ndarray | Image.Image):
        assert getattr(ours, "info", None) == getattr(theirs, "info", None), where
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        level = {"uint8": 1, "float32": 1 / 255 if ours.size and ours.min() >= 0 else 4 / 255}.get(ours.dtype.name, 0)
        assert not ours.size or abs(ours.astype(float) - theirs).mean() <= 1.5 * level, where
    elif hasattr(theirs, "__dataclass_fields__"):
        assert_alike(vars(ours), vars(theirs), where)
    else:
        assert ours == theirs, where


def compare(paths, get, epochs=1, **options):
    """The converted loader's batches. Later epochs come from the picture cache."""
    loader = torch_data.DataLoader(Own(paths, get), **{"batch_size": 4} | options)
    theirs, converted = list(loader), convert(loader, picture_cache_gb=1)
    for _ in range(epochs):
        assert_alike(ours := list(converted), theirs)
    return ours


# Seeded random programs


def drawn_on(image):
    ImageDraw.Draw(image).rectangle((3, 4, 20, 18), "red")
    return image


def through_its_pixels(image):
    image.load()[2, 3] = image.getpixel((5, 5))
    return image


def copied_and_the_original_changed(image):
    kept = image.copy()
    image.paste("blue", (0, 0, 30, 30))
    return kept


def pasted_into_another(image):
    canvas = Image.new(image.mode, (image.width + 6, image.height + 4), "green")
    canvas.paste(image, (3, 2))
    return canvas


def loaded(image):
    image.load()
    return image


def shrunk(image):
    image.thumbnail((50, 50))
    return image


def saved_and_opened(image):
    image.save(file := io.BytesIO(), "PNG")
    return Image.open(file)


def changed_as_an_array(image):
    pixels = np.array(image)
    pixels[:9] = 7
    return Image.fromarray(pixels)


ON_IMAGES = [
    drawn_on,
    through_its_pixels,
    copied_and_the_original_changed,
    pasted_into_another,
    loaded,
    shrunk,
    saved_and_opened,
    changed_as_an_array,
    copy.copy,
    copy.deepcopy,
    ImageOps.exif_transpose,
    ImageOps.mirror,
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: image.convert("RGB"),
    lambda image: image.convert("L").convert("RGB"),
    lambda image: image.crop((2, 3, image.width - 1, image.height - 4)),
    lambda image: image.crop((-2, 1.5, 60, 55)),
    lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
    lambda image: image.resize((70, 52)),
    lambda image: image.resize((190, 170), Image.Resampling.BILINEAR),
    lambda image: image if image == image.copy().copy() else image.rotate(180),
    lambda image: F.resize(image, [56]),
    lambda image: image.filter(ImageFilter.GaussianBlur(1.7)),
    v1.Compose([v1.Resize(60), v1.RandomHorizontalFlip(1)]),
    v2.Compose([v2.Pad(2, 9), drawn_on, v2.CenterCrop(50)]),
]
TO_TENSORS = [
    PLAIN,
    F.to_tensor,
    lambda image: F.normalize(F.to_tensor(np.array(image)), [0.5] * 3, [0.25] * 3),
    v2.Compose([v2.ToImage(), v2.Resize((40, 44)), v2.ToDtype(torch.float32, scale=True)]),
    v1.Compose([v1.CenterCrop(33), v1.PILToTensor()]),
    lambda image: v1.Compose([v1.ToPILImage(), v1.Resize((30, 30)), v1.ToTensor()])(np.asarray(image)),
]


def erased(tensor):
    tensor[:, :5] = 0
    return tensor


def changed_through_numpy(tensor):
    tensor.numpy()[1] = 0
    return tensor


def stacked_and_then_changed(tensor):
    stack = torch.stack([tensor, tensor])
    tensor.zero_()
    return stack[1]


ON_TENSORS = [
    erased,
    changed_through_numpy,
    stacked_and_then_changed,
    copy.deepcopy,
    torch.tensor,
    torch.as_tensor,
    tv_tensors.Image,
    lambda tensor: pickle.loads(pickle.dumps(tensor)),
    lambda tensor: tensor.clone().flip(-1),
    lambda tensor: tensor if tensor.shape[0] == 3 else None,
    lambda tensor: torch.from_numpy(np.array(tensor)),
    lambda tensor: v2.functional.horizontal_flip(tensor),
    lambda tensor: tensor if type(tensor) is torch.Tensor else tensor.flip(-2),  # only the trial can notice this one
]


@pytest.mark.parametrize("seed", range(28))
def test_code_that_touches_its_images_anywhere_gives_what_it_gave(paths, seed):
    choose = random.Random(seed)
    before = [ON_IMAGES[seed % len(ON_IMAGES)], *choose.sample(ON_IMAGES, choose.randrange(3))]
    choose.shuffle(before)
    finish, after = choose.choice(TO_TENSORS), [ON_TENSORS[seed % len(ON_TENSORS)]] * (seed % 4 > 0)
    rare = choose.choice(ON_TENSORS[:-1])  # for a sample that the trial does not see

    def get(path):
        with Image.open(path) as opened:
            image = opened.convert("RGB") if seed % 2 else loaded(opened)
        for step in before:
            image = step(image)
        tensor = finish(image)
        drawn_on(image)  # too late to show in the tensor
        for step in after + [rare] * (path == paths[1]):
            tensor = step(tensor)
        return {"tensor": tensor, "size": image.size, "image": image if seed % 3 == 0 else type(image).__name__}

    compare(paths, get, epochs=2, collate_fn=list, num_workers=seed % 8 == 0)


# The shapes that real code has


@dataclass
class Padded:
    images: object
    count: int


def dino(path):
    image, local = rgb(path), v1.Compose([v1.CenterCrop(20), v1.ToTensor()])
    return [PLAIN(image), local(image), local(image)], 0


def detr(path):
    image = F.crop(F.resize(F.hflip(rgb(path)), [150, 200]), 5, 6, 100, 120)
    return F.normalize(F.to_tensor(F.resize(image, [64, 80])), [0.5] * 3, [0.25] * 3), 0


def decoded_by_torchvision(path):
    return v2.Compose([v2.Resize((40, 40)), v2.ToDtype(torch.float32, scale=True)])(torchvision.io.decode_image(path))


SHAPES = {
    "several Composes": (dino, {}, "Image.open"),
    "pixel code of its own": (detr, {}, "Pillow's resize"),
    "cv2.imread": (lambda path: cv2.imread(path)[:50, :50], {}, "cv2.imread"),
    "a grey imdecode": (lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 0)[:50, :50], {}, "cv2.imdecode"),
    "decode_image": (decoded_by_torchvision, {}, "decode_image"),
    "a dataclass": (lambda path: PLAIN(rgb(path)), {"collate_fn": lambda x: Padded(torch.stack(x), 4)}, "resize"),
    "no batches": (lambda path: PLAIN(rgb(path)), {"batch_size": None}, "resize"),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SHAPES)
def test_common_shapes_of_dataset_are_sped_up_and_use_the_picture_cache(paths, capsys, name, workers):
    get, options, said = SHAPES[name]
    compare(paths, get, epochs=2, num_workers=workers, **options)
    report = capsys.readouterr().err
    assert said in report and "most of the time goes to" in report and picture_cache_size() > 8 * 70 * 120


def test_albumentations_with_a_mask_gives_the_very_mask(paths, capsys):
    A = pytest.importorskip("albumentations")
    pipeline = A.Compose([A.Resize(37, 53), A.HorizontalFlip(1), A.Normalize(), A.ToTensorV2()])

    def get(path):
        image = cv2.imread(path)
        return pipeline(image=image, mask=(image[..., 0] // 32).astype(np.int32))

    compare(paths, get, epochs=2)
    assert "output.normalize" in capsys.readouterr().err


def test_detection_steps_give_the_very_targets(paths, capsys):
    steps = [v2.RandomShortestSize([90]), v2.RandomRotation((30, 30)), v2.Pad(3), v2.CenterCrop(60), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.ConvertBoundingBoxFormat("XYXY"), v2.ToPureTensor()]
    chain = v2.Compose(steps)

    def get(path):
        image = rgb(path)
        boxes = [[-10, -4, 20, 20], [30, 30, 20, 25], [0, 0, 2, 2]][: len(path) % 4 if path != paths[2] else 0]
        boxes = tv_tensors.BoundingBoxes(np.reshape(boxes, (-1, 4)), format="XYWH", canvas_size=image.size[::-1])
        masks = tv_tensors.Mask(noise(len(boxes), image.height, image.width).astype(np.int64))
        return chain(image, {"boxes": boxes, "masks": masks, "image_id": 7})

    compare(paths, get, collate_fn=list)
    assert "Pillow's resize" in capsys.readouterr().err


def test_hugging_faces_with_transform_is_sped_up(paths, capsys):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    dataset = dataset.with_transform(lambda rows: {"pixels": [PLAIN(one.convert("RGB")) for one in rows["image"]]})
    loader = torch_data.DataLoader(dataset, 4)
    assert_alike(list(convert(loader)), list(loader))
    assert "output.normalize" in capsys.readouterr().err


@pytest.mark.parametrize("rewind", ["seed", "state", "method", "pipelines", "copy", "set_random_state"])
def test_an_image_and_its_mask_still_move_alike_where_the_code_repeats_the_draws(paths, rewind):
    A = pytest.importorskip("albumentations")
    pipelines = [A.Compose([A.RandomCrop(30, 30), A.HorizontalFlip()], seed=3) for _ in range(2)]
    unseeded = A.Compose([A.RandomCrop(30, 30), A.HorizontalFlip()])
    crop = [v1.RandomCrop(30), v1.RandomHorizontalFlip(), v1.PILToTensor()]

    def get(path):
        image, state = rgb(path), torch.get_rng_state()
        if rewind == "pipelines":
            return [pipeline(image=np.array(image))["image"][..., 0] for pipeline in pipelines]
        results, seed = [], random.getrandbits(30)
        if rewind in ("copy", "set_random_state"):
            for pipeline in (unseeded, copy.deepcopy(unseeded) if rewind == "copy" else unseeded):
                if rewind == "set_random_state":
                    pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
                results.append(pipeline(image=np.array(image))["image"])
            return results
        for one in (image, image.getchannel(0).convert("P")):
            if rewind != "state":
                (torch if rewind == "seed" else torch.default_generator).manual_seed(seed)
            elif results:
                torch.set_rng_state(state)
            results.append(v1.Compose(crop)(one)[0])
        return results

    for images, masks in convert(torch_data.DataLoader(Own(paths, get), 4, num_workers=1)):
        assert torch.equal(images, masks)


def test_to_tensor_in_a_compose_gives_the_very_bits(tmp_path):
    Image.fromarray(np.arange(256, dtype=np.uint8).reshape(1, -1).repeat(80, 0)).save(tmp_path / "mask.png")
    chain = v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor()])
    compare([tmp_path / "mask.png"], lambda path: chain(Image.open(path)).double(), epochs=2)


# Unusual files


def test_unusual_files_are_as_pillow_gives_them(data, tmp_path):
    Image.fromarray(noise(20, 20).astype(np.uint16) * 200).save(tmp_path / "deep.png")
    files = [tmp_path / "deep.png", *data.glob("formats/exif/*"), *data.glob("formats/p*/*")]

    def get(path):
        try:
            image = Image.open(path)
            return fingerprint([np.asarray(image), np.asarray(rgb(path)), image.mode, sorted(map(str, image.info))])
        except Exception as error:
            return type(error).__name__

    assert len(files) > 40
    compare(files, get, epochs=2, batch_size=16)


@pytest.fixture
def damaged(paths, tmp_path):
    whole = Path(paths[0]).read_bytes()
    contents = {
        "cut": whole[:-300],
        "short": whole[:-300] + b"\xff\xd9",
        "marker": whole[:-300] + b"\xff\xc0\0\1" + whole[-296:],
        "tables": whole.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\x09", 1),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return [*paths[:3], *(tmp_path / name for name in contents), paths[3]]


@pytest.mark.parametrize("takes_truncated", [False, True])
def test_a_dataset_that_skips_damaged_files_skips_the_same_ones(damaged, monkeypatch, takes_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", takes_truncated)

    def get(path):
        try:
            image = rgb(path)
        except OSError:
            return torch.zeros(3, 40, 40), False
        return PLAIN(image), True

    batches = compare(damaged, get, num_workers=1)
    assert takes_truncated or not all(torch.cat([is_whole for _, is_whole in batches]))


def test_a_crop_of_an_image_that_is_too_small_raises_the_librarys_error(paths):
    chain = v1.Compose([v1.RandomCrop(72), v1.ToTensor()])
    with pytest.raises(ValueError, match="larger than input image size"):
        list(convert(torch_data.DataLoader(Own(paths[::-1], lambda path: chain(rgb(path))), 8)))


# Steps that are left to their library


def test_a_chain_that_disagrees_on_the_users_samples_is_left_to_the_library(tmp_path, capsys):
    Image.fromarray(noise(90, 90, 3)).save(tmp_path / "noise.png")
    chain = v1.Compose([v1.RandomResizedCrop(37, (1, 1), (1, 1)), v1.ToTensor()])
    compare([tmp_path / "noise.png"], lambda path: chain(rgb(path)))
    assert "left to torchvision: ours is" in capsys.readouterr().err


def test_an_argument_that_we_do_not_know_leaves_the_step_to_the_library(paths, capsys, monkeypatch):
    A = pytest.importorskip("albumentations")
    steps = [
        A.Resize(20, 20, area_for_downscale="image"),
        A.RandomResizedCrop((9, 9), (1, 1), area_for_downscale="image"),
    ]
    pipeline = A.Compose([*steps, A.ColorJitter(0, 0, 0, 0), A.Normalize(normalization="min_max"), A.ToTensorV2()])
    monkeypatch.delattr(pipeline.transforms[2], "hue")  # as a later release may name it otherwise
    pipeline.transforms[2].p = 0
    compare(paths, lambda path: pipeline(image=cv2.imread(path))["image"])
    assert capsys.readouterr().err.count("left to albumentations") == 5


def test_a_range_that_no_config_would_take_works(paths):
    chain = v1.Compose([v1.RandomResizedCrop(9, scale=(0, 1)), v1.ToTensor()])
    assert next(iter(convert(torch_data.DataLoader(Own(paths, lambda path: chain(rgb(path))), 8)))).shape == (
        8,
        3,
        9,
        9,
    )


def test_a_shift_moves_by_whole_pixels(tmp_path):
    Image.fromarray(noise(40, 40, 3) // 128 * 255).save(tmp_path / "sharp.png")
    chain = v1.Compose([v1.RandomAffine(0, (0.2, 0.2), interpolation=2), v1.PILToTensor()])
    (images,) = convert(torch_data.DataLoader(Own([tmp_path / "sharp.png"] * 8, lambda path: chain(rgb(path))), 8))
    assert set(images.unique().tolist()) == {0, 255} and len(images.unique(dim=0)) > 4


def test_settings_that_change_from_sample_to_sample_are_followed(paths):
    chain = v2.Compose([v2.RandomApply([v2.Resize([9, 9])], 1), v2.PILToTensor()])

    def get(path):
        chain.transforms[0].transforms[0].size[0] = 10 + paths.index(path)
        return chain(rgb(path))

    compare(paths, get, collate_fn=list)


# Draws


@pytest.mark.parametrize("seed", [None, 42])
def test_albumentations_own_generator_repeats_for_any_workers_and_after_a_resume(paths, seed):
    A = pytest.importorskip("albumentations")

    def loader(workers):
        torch.manual_seed(0)
        pipeline = A.Compose([A.RandomCrop(20, 20), A.GaussNoise(p=1)], seed=seed)
        dataset = Own(paths, lambda path: pipeline(image=cv2.imread(paths[0]))["image"])
        return convert(torch_data.DataLoader(dataset, 2, num_workers=workers))

    whole, interrupted = list(map(fingerprint, loader(0))), loader(2)
    first = fingerprint(next(iter(interrupted)))
    (resumed := loader(1)).load_state_dict(interrupted.state_dict())
    assert [first, *map(fingerprint, resumed)] == whole and len(set(whole)) == 4


def test_the_bytes_do_not_depend_on_whether_the_code_touches_its_tensors(paths):
    def batches(touch):
        torch.manual_seed(0)
        return fingerprint(list(convert(torch_data.DataLoader(Own(paths, lambda path: touch(RANDOM(rgb(path)))), 4))))

    assert batches(lambda tensor: tensor) == batches(torch.clone) == batches(torch.tensor)


def test_the_views_of_one_image_are_those_of_as_many_copies(paths):
    chain = v1.Compose([v1.RandomResizedCrop(16), v1.RandomApply([v1.ColorJitter(0.4)]), np.array])

    def views(image_of):
        torch.manual_seed(0)
        dataset = Own(paths, lambda path: np.array([chain(image) for image in image_of(path)]))
        return next(iter(convert(torch_data.DataLoader(dataset, 2))))

    shared = views(lambda path: [rgb(path)] * 11)
    assert (
        torch.equal(shared, views(lambda path: [rgb(path) for _ in range(11)])) and len(shared[0].unique(dim=0)) == 11
    )


# The trainer


def test_the_trainers_own_calls_and_its_other_threads_never_change(paths):
    functions, seen = (Image.open, cv2.imread, F.to_tensor, v1.Compose.__call__, random.seed), []

    def in_another_thread():
        seen.append((type(Image.open(paths[0]).convert("RGB")), type(PLAIN(rgb(paths[0])))))

    def get(path):
        (thread := threading.Thread(target=in_another_thread)).start()
        thread.join()
        return PLAIN(rgb(path))

    for _ in convert(torch_data.DataLoader(Own(paths, get), 4)):
        assert functions == (Image.open, cv2.imread, F.to_tensor, v1.Compose.__call__, random.seed)
    assert seen == [(Image.Image, torch.Tensor)] * 8  # and the trial has left nothing in the trainer


def test_the_trial_does_not_move_the_trainers_place_in_an_open_file(tmp_path):
    (tmp_path / "records").write_bytes(bytes(range(8)))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        assert next(iter(convert(torch_data.DataLoader(Own(range(8), lambda _: file.read(1)[0]), 8)))).tolist() == [
            *range(8)
        ]


def test_a_dataset_that_uses_a_queue_and_a_manager_works(capsys):
    with multiprocessing.Manager() as manager:
        seen, progress = manager.dict(start=0), multiprocessing.Queue(4)
        progress.put(-1)  # both are in use before the fork
        (reader := threading.Thread(target=lambda: list(iter(progress.get, None)))).start()

        def get(number):
            progress.put(number)
            seen[number] = number
            return seen[number]

        loader = convert(torch_data.DataLoader(Own(range(40), get), 4, num_workers=2, persistent_workers=True))
        assert torch.cat(list(loader)).tolist() == [*range(40)] and "could not try" not in capsys.readouterr().err
        progress.put(None)
        reader.join()


def test_without_a_trial_no_deferred_tensor_reaches_the_loop(paths):
    dataset = Own(dict(zip(paths, paths, strict=True)), lambda path: PLAIN(rgb(path)))
    loader = torch_data.DataLoader(dataset, 4, sampler=paths, collate_fn=lambda x: Padded(torch.stack(x), 4))
    assert_alike(list(convert(loader)), list(loader))


def test_functions_that_the_script_has_replaced_keep_their_effect(paths, monkeypatch):
    imread = cv2.imread
    monkeypatch.setattr(cv2, "imread", lambda path: imread(path)[..., ::-1].copy())
    compare(paths, lambda path: cv2.imread(path)[:9, :9], epochs=2)
    digits = object.__new__(torchvision.datasets.MNIST)
    digits.data, digits.targets = torch.from_numpy(noise(4, 28, 28)), torch.arange(4)
    digits.transform, digits.target_transform, plain = v1.ToTensor(), None, type(digits).__getitem__
    monkeypatch.setattr(type(digits), "__getitem__", lambda self, index: (*plain(self, index), index))
    assert_alike(list(convert(loader := torch_data.DataLoader(digits, 4))), list(loader))


def test_a_colour_step_in_a_compose_of_the_users_own_is_sped_up(paths, capsys):
    step = v2.ColorJitter((1.3, 1.3))
    compare(paths, lambda path: step((rgb(path), {"image_id": 3})), collate_fn=list)
    assert "ColorJitter  " in (report := capsys.readouterr().err) and "left to" not in report


def test_images_and_tensors_that_a_dataset_keeps_are_ordinary_ones(paths):
    kept = {}

    def get(path):
        kept[path] = kept.get(path) or (image := rgb(path), PLAIN(image))
        return kept[path][1]

    loader = convert(torch_data.DataLoader(Own(paths, get), 4))
    assert fingerprint(list(loader)) == fingerprint(list(loader))
    assert {tuple(map(type, pair)) for pair in kept.values()} == {(Image.Image, torch.Tensor)}


def test_offload_takes_any_stack_that_reaches_the_batch_untouched(paths, capsys):
    def collate(samples):
        return {"views": [torch.stack(views) for views in zip(*(views for views, _ in samples), strict=True)]}

    loader = torch_data.DataLoader(Own(paths, dino), 4, collate_fn=collate, num_workers=1)
    ours = [batch["views"] for batch in convert(loader, offload="decode", dtype="float16")]
    assert {view.dtype for views in ours for view in views} == {torch.float16}
    assert_alike([[view.float().cpu() for view in views] for views in ours], [batch["views"] for batch in loader])
    assert "Nothing is offloaded" not in capsys.readouterr().err


FOUR_RANKS = """
import sys, time, torch, prefetch.torch
from torchvision import datasets, transforms
from prefetch.ipc.keeper_connection import picture_cache_size
torch.distributed.init_process_group("gloo")
dataset = datasets.ImageFolder(sys.argv[1], transforms.Compose([transforms.RandomCrop(32), transforms.ToTensor()]))
sampler = torch.utils.data.DistributedSampler(dataset)
loader = torch.utils.data.DataLoader(dataset, 3, sampler=sampler, num_workers=1)
loader = prefetch.torch.convert(loader, picture_cache_gb=1)
for epoch in range(3):
    sampler.set_epoch(epoch)
    list(loader)
    torch.distributed.barrier()
    if not sampler.rank:
        print(picture_cache_size())
        time.sleep(1.5 * (epoch == 0))  # longer than the keeper would wait for a worker
        print(picture_cache_size())
    torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_four_ranks_whose_workers_end_with_each_epoch_hold_one_copy(tmp_path):
    (tmp_path / "images/a").mkdir(parents=True)
    for number in range(24):
        Image.new("RGB", (400, 300), (10 * number, 0, 0)).save(tmp_path / f"images/a/{number}.png")
    (tmp_path / "train.py").write_text(FOUR_RANKS)
    output = run(
        *TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 4, tmp_path / "train.py", tmp_path / "images"
    )
    assert [round(int(size) / (400 * 300 * 3)) for size in output.split()] == [24] * 6


# Loaders of other classes


def test_a_subclass_keeps_its_class_its_methods_and_its_attributes(paths):
    class Counting(torch_data.DataLoader):
        def __init__(self, dataset, shuffle):
            super().__init__(dataset, 4, shuffle, num_workers=1)
            self.shuffle, self._epoch, self._workers = shuffle, 0, "its own"

        def set_epoch(self, epoch):
            self._epoch = epoch

        def __iter__(self):
            return ((self._epoch, batch) for batch in super().__iter__())

    loader = convert(Counting(Own(paths, lambda path: PLAIN(rgb(path))), True), picture_cache_gb=1)
    loader.set_epoch(3)
    assert isinstance(loader, Counting) and loader.shuffle and [epoch for epoch, _ in loader] == [3, 3]
    assert loader.state_dict()["_num_yielded"] == 2 and picture_cache_size() and loader._workers == "its own"


@pytest.mark.parametrize("endless", [False, True])
def test_timms_loader_is_converted(photos, endless, capsys):
    timm = pytest.importorskip("timm.data")
    options = {"num_workers": 1, "device": torch.device("cpu"), "use_multi_epochs_loader": endless}
    loader = timm.create_loader(timm.create_dataset("", photos["path"]), 64, 7, **options)
    converted = convert(loader)
    for _ in range(2):
        assert_alike(list(converted), list(loader))
    assert type(converted) is type(loader) and "center_crop" in capsys.readouterr().err


def test_timms_mixup_can_still_be_switched_off(photos):
    timm = pytest.importorskip("timm.data")
    options = {"is_training": True, "device": torch.device("cpu"), "persistent_workers": False, "num_workers": 0}
    mixup = timm.FastCollateMixup(num_classes=3, label_smoothing=0)
    loader = convert(timm.create_loader(timm.create_dataset("", photos["path"]), 32, 10, collate_fn=mixup, **options))
    assert loader.mixup_enabled
    loader.mixup_enabled = False
    assert all((labels.max(dim=1).values == 1).all() for _, labels in loader)


def test_ultralytics_endless_loader_is_converted(paths):
    build = pytest.importorskip("ultralytics.data.build")
    loader = build.InfiniteDataLoader(Own(paths, lambda path: cv2.imread(path)[:9, :9]), 4, num_workers=1)
    converted = convert(loader, picture_cache_gb=1)
    for _ in range(2):
        assert_alike(list(converted), list(loader))
        converted.reset()
    assert picture_cache_size()


def test_write_config_refuses_a_name_that_is_not_utf8(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "a" / os.fsdecode(b"\xff.png"))
    dataset = torch_data.Subset(torchvision.datasets.ImageFolder(tmp_path, PLAIN), [0])
    with pytest.raises(ConfigError, match="not UTF-8"):
        convert(torch_data.DataLoader(dataset), tmp_path / "equal.yaml")
