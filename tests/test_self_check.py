"""`offload` compares its images with the workers', and steps down when they differ. `bench --device` does so too."""

import warnings
from itertools import count

import numpy as np
import pytest
from PIL import Image

from prefetch import ConfigError, DataWarning
from tests.kit import cli, cli_json, config, fingerprint, picture, python_source, saved, take
from tests.videos import class_folders

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")

from prefetch.commands.device_bench import LevelResult, recommended  # noqa: E402
from prefetch.torch import Loader, SplitLoader, convert  # noqa: E402
from prefetch.torch.offload import decoding, plain, self_check  # noqa: E402

pytestmark = pytest.mark.slow

CROP = {"transforms": [{"type": "random_resized_crop", "size": 72}], "output": {"normalize": "imagenet"}}


def spoil_decoder(monkeypatch, change, after=0):
    decode, calls = decoding._decode, count()

    def spoilt(files, device):
        images = decode(files, device)
        return list(map(change, images)) if next(calls) >= after else images

    monkeypatch.setattr(decoding, "_decode", spoilt)


def fail(image):
    raise RuntimeError("not compiled with nvJPEG")


def swap_channels(image):
    return image.flip(0)


@pytest.mark.parametrize(
    ("change", "said", "workers"),
    [
        (fail, "the decoder failed .*not compiled with nvJPEG", 1),
        (swap_channels, "an image differed", 1),
        (lambda image: image.roll(2, 2), "an image differed", 0),
        (lambda image: image.mT, "came out with the shape", 0),
    ],
)
def test_a_bad_decoder_is_replaced_before_the_trainer_gets_a_batch(photos, monkeypatch, change, said, workers):
    spoil_decoder(monkeypatch, change)
    with (
        pytest.warns(DataWarning, match=f'{said}.*offload="resize" takes over') as caught,
        Loader(config(photos, workers=workers, **CROP), offload="decode") as loader,
    ):
        assert take(loader, 8) == take(Loader(config(photos, **CROP), offload="resize"), 8)
        loader.set_epoch(0)
        next(iter(loader))
    assert len(caught) == 1


@pytest.mark.parametrize(("change", "first_safe"), [(fail, 3), (swap_channels, 4)])
def test_a_later_failure_is_caught_at_once_and_a_later_error_at_the_next_check(photos, monkeypatch, change, first_safe):
    stream = config(photos, **CROP)
    decoded, resized = (take(Loader(stream, offload=level), 8) for level in ("decode", "resize"))
    monkeypatch.setattr(self_check, "CHECK_EVERY", 5)
    spoil_decoder(monkeypatch, change, after=3)
    with pytest.warns(DataWarning, match="takes over"):
        seen = take(Loader(stream, offload="decode"), 8)
    assert seen[:3] == decoded[:3] and seen[first_safe:] == resized[first_safe:]


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_if_all_painting_is_wrong_the_workers_images_are_delivered(photos, monkeypatch, layout):
    stream, bytes_stream = (config(photos, output={"layout": layout, **more}) for more in ({}, {"dtype": "uint8"}))
    expected = list(Loader(stream).steps(3))
    normalized = list(Loader(bytes_stream, normalize="imagenet").steps(3))
    monkeypatch.setattr(plain, "paint", lambda *arguments: arguments[-1].fill_(np.nan))
    with pytest.warns(DataWarning, match="decode.*resize.*normalize.*The workers finish the images") as caught:
        batches = list(Loader(stream, offload="decode", dtype="bfloat16", channels_last=True).steps(3))
    assert len(caught) == 1 and (layout == "HWC" or batches[0].images.is_contiguous(memory_format=torch.channels_last))
    assert all(torch.equal(one.images, other.images.bfloat16()) for one, other in zip(batches, expected, strict=True))
    with pytest.warns(DataWarning, match="The workers finish the images"):
        for one, other in zip(Loader(bytes_stream, normalize="imagenet").steps(3), normalized, strict=True):
            torch.testing.assert_close(one.images, other.images)


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "antialias", "cubic"])
def test_pure_noise_raises_no_false_alarm(tmp_path, interpolation):
    for side in (90, 144, 200, 280):
        picture(tmp_path / f"{side}.jpg", side, side)
    resize = {"type": "resize", "size": 72, "interpolation": interpolation}
    stream = config({"type": "folder", "path": str(tmp_path)}, transforms=[resize])
    with warnings.catch_warnings(action="error", category=DataWarning), Loader(stream, offload="decode") as loader:
        assert len(next(iter(loader))) == 4 and loader.stats()["streams"]["train"]["device_share"]["decode"] == 1


def test_convert_steps_down_once_for_all_its_epochs(photos, monkeypatch):
    def two_epochs(level):
        converted = convert(loader, offload=level)
        torch.manual_seed(0)
        return fingerprint([list(converted), list(converted)])

    chain = v2.Compose([v2.RandomResizedCrop(72), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    dataset = torchvision.datasets.ImageFolder(photos["path"], chain)
    loader = torch.utils.data.DataLoader(dataset, 11, True, num_workers=1)  # so few batches that all are asked for
    spoil_decoder(monkeypatch, swap_channels)
    with pytest.warns(DataWarning, match='offload="resize" takes over') as caught:
        assert two_epochs("decode") == two_epochs("resize")
    assert [one.category for one in caught].count(DataWarning) == 1


@pytest.mark.parametrize("is_a_stream", [True, False])
def test_hugging_faces_trainer_steps_down_once(photos, monkeypatch, tmp_path, is_a_stream):
    transformers = pytest.importorskip("transformers")
    from prefetch.integrations.transformers import StreamDataset, Trainer

    class Model(torch.nn.Linear):
        def forward(self, pixel_values, labels):
            self.seen.append(fingerprint(pixel_values))
            return {"loss": super().forward(pixel_values.mean((2, 3))).mean()}

    def collate(samples):
        return {"pixel_values": torch.stack([image for image, _ in samples]), "labels": torch.zeros(len(samples))}

    def seen(level):
        model = Model(3, 1)
        model.seen = []
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, use_cpu=True, report_to=[], save_strategy="no"
        )
        Trainer(model, arguments, offload=level, **data).train()
        return model.seen

    chain = v2.Compose([v2.RandomResizedCrop(72), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    data = {"train_dataset": torchvision.datasets.ImageFolder(photos["path"], chain), "data_collator": collate}
    data = {"train_dataset": StreamDataset(config(photos, **CROP))} if is_a_stream else data
    spoil_decoder(monkeypatch, swap_channels)
    with pytest.warns(DataWarning, match='offload="resize" takes over') as caught:
        assert seen("decode") == seen("resize")
    assert [one.category for one in caught].count(DataWarning) == 1


def test_a_full_device_is_an_error(photos, monkeypatch):
    def full(image):
        raise torch.cuda.OutOfMemoryError("out of memory")

    spoil_decoder(monkeypatch, full)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        next(iter(Loader(config(photos, **CROP), offload="decode")))


def test_either_library_decodes_alone(photos, monkeypatch):
    pytest.importorskip("torchcodec")
    stream = config(photos, **CROP)
    with monkeypatch.context() as patch:
        patch.delattr(torchvision.io, "decode_jpeg")
        expected = take(Loader(stream, offload="decode"), 2)
    monkeypatch.setattr(decoding, "has_torchcodec", lambda: False)
    assert take(Loader(stream, offload="decode"), 2) == expected
    with pytest.raises(ConfigError, match="a process for each GPU"):
        SplitLoader(stream, devices=["cuda:0", "cuda:1"], offload="decode")
    monkeypatch.delattr(torchvision.io, "decode_jpeg")
    with pytest.warns(DataWarning, match="install torchcodec"):
        next(iter(Loader(stream, offload="decode")))


def test_an_orientation_that_pillow_ignores_is_not_applied_by_the_decoder(tmp_path):
    (exif := Image.Exif())[274] = 3
    Image.fromarray(picture(tmp_path / "a/0.jpg", 90, 90)).save(tmp_path / "a/0.jpg", exif=exif)
    chain = v2.Compose([v2.CenterCrop(80), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    loader = torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(tmp_path, chain))
    torch.testing.assert_close(next(iter(convert(loader, offload="decode")))[0].cpu(), next(iter(loader))[0])


def test_another_kind_of_device_gets_a_plain_blocking_move_and_no_offload(photos, monkeypatch):
    moves, to = [], torch.Tensor.to

    def moved(tensor, *arguments, **options):
        if arguments and arguments[0] == torch.device("mps"):
            moves.append((tensor.dtype, options["non_blocking"]))
            return to(tensor, "meta")
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", moved, raising=False)
    loader = Loader(config(photos, output={"dtype": "uint8"}), device="mps", normalize="imagenet")
    doubles = torch.utils.data.DataLoader([0.5])
    assert next(iter(loader)).images.is_meta and next(iter(convert(doubles, device="mps"))).is_meta
    assert set(moves) == {(torch.float32, False), (torch.int64, False)}
    for make in (lambda **options: Loader(config(photos), **options), lambda **options: convert(doubles, **options)):
        with pytest.raises(ConfigError, match="offload needs a CUDA device"):
            make(device="mps", offload="resize")


def test_bench_compares_and_times_each_level_and_passes_over_a_wrong_one(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("prefetch.commands.device_bench._REPEATED_SAMPLES", 8)
    arguments = "bench", saved(config(photos, workers=1, **CROP), tmp_path), "--device", "cpu", "--seconds", 0.1
    levels = cli_json(*arguments)["levels"]
    assert [level["offload"] for level in levels] == [None, "normalize", "resize", "decode"]
    assert all(level["images_per_s"] > 0 and level["next_ms"] > 0 and not level["problem"] for level in levels)
    assert levels[0]["levels_apart"] == 0 < levels[3]["levels_apart"] < 3
    spoil_decoder(monkeypatch, swap_channels)
    text = " ".join(cli(*arguments).out.split())
    assert "an image differed" in text and "Recommended: " in text and 'Recommended: offload="decode"' not in text


def test_bench_times_clips_without_offload_and_says_why_no_level_takes_them(tmp_path, monkeypatch):
    monkeypatch.setattr("prefetch.commands.device_bench._REPEATED_SAMPLES", 4)
    settings = config(class_folders(tmp_path / "in", 4) | {"video": {"frames": 2}}, workers=1)
    none, *levels = cli_json("bench", saved(settings, tmp_path), "--device", "cpu", "--seconds", 0.1)["levels"]
    assert none["images_per_s"] > 0 and ["clips" in level["problem"] for level in levels] == [True] * 3


def test_bench_recommends_the_safest_of_the_fastest_levels():
    def choice(*rates, problem=""):
        levels = zip((None, "normalize", "resize", "decode"), rates, ("", "", "", problem), strict=True)
        return recommended([LevelResult(level, rate, 1, 0, text) for level, rate, text in levels]).offload

    assert choice(100, 102, 104, 90) is None and choice(100, 130, 200, 205) == "resize"
    assert choice(100, 130, 200, 600) == "decode" and choice(100, 130, 200, 600, problem="wrong") == "resize"


@pytest.mark.parametrize(
    ("options", "said"),
    [(["gpu"], "does not know"), (["cpu", "--ranks", 2], "one rank"), (["cpu"], "gives no prefetch.Samples")],
)
def test_bench_refuses_what_it_cannot_measure(tmp_path, options, said):
    source = python_source("Faulty", fault="bug", marks=str(tmp_path))
    result = cli("bench", saved(config(source, workers=1), tmp_path), "--device", *options)
    assert result.code and said in " ".join(result.err.split())
