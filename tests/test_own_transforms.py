"""Targets stay right through the user's functions and other libraries' transforms, or the run is refused."""

import cv2
import numpy as np
import pytest
from PIL import Image

from prefetch import ConfigError, Map, Sample, SampleError, sources
from prefetch import transforms as T
from tests.kit import RAW, noise, whole

BOX = [10, 32, 30, 44]
IMAGE = noise(80, 100, 3)


def v2():
    return pytest.importorskip("torchvision.transforms.v2")


def albumentations():
    return pytest.importorskip("albumentations")


def halved(image, target):
    boxes = {"boxes": target["boxes"] / 2} if "boxes" in target else {}
    return cv2.resize(image, (50, 40)), target | boxes


def cropped(image, target):
    return image[8:, 5:], target | ({"boxes": target["boxes"] - [5, 8, 5, 8]} if "boxes" in target else {})


def flipped(image, target):
    boxes = {"boxes": abs([100, 0, 100, 0] - target["boxes"][:, [2, 1, 0, 3]])} if "boxes" in target else {}
    return image[:, ::-1], target | boxes


def blurred(image, target):
    return cv2.blur(image, (5, 5)), target


def slow(make):
    return pytest.param(make, marks=pytest.mark.slow)


def back(transform, has_box):
    sample = Sample(IMAGE, boxes=[BOX], labels=[0]) if has_box else Sample(IMAGE)
    batch = whole([sample], transforms=[transform, T.Flip(1)], output=RAW)
    height, width = batch.sizes[0]
    return batch.to_original(0, batch.targets[0]["boxes"] if has_box else [0, 0, width, height])[0]


@pytest.mark.parametrize("has_box", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: cropped,
        lambda: flipped,
        slow(lambda: albumentations().PadIfNeeded(128, 128)),
        slow(lambda: albumentations().Compose([albumentations().HorizontalFlip(p=1), albumentations().Resize(40, 40)])),
        slow(lambda: v2().Pad(4)),
        slow(lambda: v2().RandomResizedCrop((80, 100), scale=(0.8, 0.9))),
    ],
)
def test_to_original_refuses_to_guess_after_a_step_that_moved_pixels(make, has_box):
    with pytest.raises(ConfigError, match="moves_pixels: false"):
        back(make(), has_box)


@pytest.mark.parametrize("has_box", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda image: 255 - image[..., ::-1],
        lambda: T.Python(halved, moves_pixels=False),
        slow(lambda: albumentations().Compose([albumentations().Blur(p=1), albumentations().LongestMaxSize(50)])),
        slow(lambda: v2().Compose([v2().Resize(40), v2().GaussianBlur(3)])),
    ],
)
def test_to_original_follows_steps_that_leave_pixels_in_place(make, has_box):
    assert back(make(), has_box) == pytest.approx(BOX if has_box else [0, 0, 100, 80], abs=0.01)


@pytest.mark.parametrize("function", [halved, blurred])
def test_boxes_show_that_a_function_left_pixels_in_place(function):
    assert back(function, has_box=True) == pytest.approx(BOX)


def test_a_box_that_is_its_own_mirror_image_shows_nothing():
    sample = Sample(IMAGE, boxes=[[40, 10, 60, 30]], labels=[0])
    assert np.isnan(whole([sample], transforms=[lambda image, target: blurred(*flipped(image, target))]).scales).all()


def test_scales_are_no_numbers_after_a_step_that_moved_pixels():
    assert np.isnan(whole([Sample(IMAGE)], transforms=[cropped, T.Materialize()]).scales).all()


@pytest.mark.parametrize("move", [lambda image: image[:, ::-1], lambda image: np.roll(image, 3, axis=0)])
def test_a_function_of_the_image_alone_may_not_move_pixels_under_boxes(move):
    with pytest.raises(SampleError, match="moved its pixels"):
        whole([Sample(IMAGE, boxes=[BOX], labels=[0])], transforms=[move])


def mask_type():
    return pytest.importorskip("torchvision.tv_tensors").Mask


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: v2().Pad(4), 200),
        (lambda: v2().Compose([v2().Pad(4, fill={mask_type(): 7, "others": 0})]), 7),
        (lambda: v2().Pad(4, fill={mask_type(): 0, "others": 9}), 0),
        (lambda: v2().Compose([v2().Pad(0, fill={mask_type(): 7, "others": 0}), v2().Pad(4)]), 200),
        (lambda: albumentations().Pad(4), 200),
        (lambda: albumentations().Compose([albumentations().Pad(4, fill_mask=7)]), 7),
    ],
)
def test_a_library_pads_labels_with_ignore_unless_it_was_given_a_fill(make, expected):
    labels, depth, mask = IMAGE[..., 0] % 3, IMAGE[..., 1] + 0.5, IMAGE[..., 2] % 2
    sample = Sample(IMAGE, boxes=[BOX], labels=[0], masks=[mask], maps={"labels": labels, "depth": depth})
    batch = whole(sources.Python([sample], maps={"labels": Map(ignore=200)}), transforms=[make()])
    assert np.array_equal(batch.maps["labels"][0], np.pad(labels, 4, constant_values=expected))
    assert np.array_equal(batch.targets[0]["masks"][0], np.pad(mask, 4))


class Faces(list):
    def __init__(self, names):
        super().__init__([Sample(IMAGE, boxes=[BOX], labels=[0], keypoints=[[[20, 9, 2], [12, 5, 2], [28, 6, 1]]])])
        self.keypoint_names = names

    def __reduce__(self):
        return Faces, (self.keypoint_names,)


SWAPPED = [[80, 9, 2], [72, 6, 1], [88, 5, 2]]


def mirrored_keypoints(names, flip=T.Flip(1), **keys):  # noqa: B008
    batch = whole(sources.Python(lambda: Faces(names), **keys), transforms=[flip])
    return batch.targets[0]["keypoints"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "nose LEye REye",
        "nose earL earR",
        "nose lwrist rwrist",
        "fin EYE_LEFT EYE_RIGHT",
        "top FL FR",
        "nose pawLF pawRF",
        "spine1 l_1 r_1",
    ],
)
def test_a_flip_swaps_keypoints_by_any_usual_spelling_of_their_sides(names):
    assert mirrored_keypoints(names.split()).tolist() == SWAPPED


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "",
        "1 2 3",
        "kp0 kp1 kp2",
        "nez gauche droite",
        "nose tip_1 tip_2",
        "nose top_izq top_der",
        "face_7 left right",
        "nose left_a b",
    ],
)
def test_a_flip_is_refused_until_the_sides_of_keypoints_are_known(names):
    with pytest.raises(ConfigError, match="keypoint_flip"):
        mirrored_keypoints(names.split())
    assert mirrored_keypoints(names.split(), keypoint_flip=(0, 2, 1)).tolist() == SWAPPED
    assert mirrored_keypoints(names.split(), T.Flip(0))[:, 0].tolist() == [20, 12, 28]


def test_keypoints_on_the_middle_line_keep_their_places():
    assert mirrored_keypoints(["nose", "neck", "tail_base"])[:, 0].tolist() == [80, 88, 72]


@pytest.mark.slow
@pytest.mark.parametrize("partners", [(0, 1), (1, 2, 0), (0, 1, 5)])
def test_a_keypoint_flip_that_cannot_be_right_is_refused(partners):
    with pytest.raises(ConfigError, match="keypoint_flip"):
        mirrored_keypoints([], keypoint_flip=partners)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: v2().RandomHorizontalFlip(1), lambda: albumentations().HorizontalFlip(p=1)])
def test_a_librarys_flip_swaps_left_and_right(make):
    assert mirrored_keypoints(["nose", "left", "right"], make()) == pytest.approx(np.array(SWAPPED), abs=1)
    with pytest.raises(ConfigError, match="keypoint_flip"):
        mirrored_keypoints([], make())


def adds_edges(image, target):
    return image, target | {"edges": image[..., 0].copy()}


@pytest.mark.parametrize(
    ("sample", "steps"),
    [
        (Sample(IMAGE), [adds_edges, T.Flip()]),
        (Sample(IMAGE), [adds_edges, T.Materialize(), T.OneOf([[T.Rotate90()]])]),
        (Sample(IMAGE), [adds_edges, lambda image: image[::-1]]),
        (Sample(IMAGE, extras={"more": {"edges": IMAGE}}), [T.Flip()]),
        (Sample(IMAGE, extras={"edges": Image.fromarray(IMAGE)}), [T.Resize(40)]),
    ],
    ids=["flip", "after materialize", "function", "in a dict", "of a Sample"],
)
def test_an_extra_of_the_images_size_is_never_left_behind(sample, steps):
    with pytest.raises(ConfigError, match=r"edges' has the image's size.*among the maps"):
        whole([sample], transforms=steps)


def test_an_extra_of_the_images_size_arrives_if_nothing_moves_after_it():
    batch = whole([Sample(IMAGE)], transforms=[T.Flip(1), adds_edges, T.ColorJitter(0.5), lambda image: image // 2])
    assert np.array_equal(batch.extras["edges"], [IMAGE[:, ::-1, 0]])
