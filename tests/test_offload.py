"""`offload`: the device finishes the batch. Each test runs on the CPU, and on a GPU where there is one."""

import json
import os
import sys
import threading
from collections import UserDict
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import prefetch
from prefetch import ConfigError, DataWarning, SampleError
from prefetch.shard.geometry import CUBIC, NEAREST
from tests.chains import affine, mixing, transform
from tests.kit import (
    AUGMENTED,
    PREFETCHD,
    RAW,
    cli,
    config,
    epoch,
    fingerprint,
    free_port,
    picture,
    python_source,
    run,
    take,
    wait_for,
)
from tests.test_programs import batch_and_programs, chains, fills, kinds, outputs, placing, sources  # noqa: F401
from tests.test_promises import NAMES, streams  # noqa: F401

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from prefetch.torch import Loader, SplitLoader, convert  # noqa: E402
from prefetch.torch.offload.painting import Painter, has_kernel  # noqa: E402
from prefetch.workers.pixels.program import ColourOp, Placement, Warp  # noqa: E402
from tests import reference  # noqa: E402

pytestmark = pytest.mark.slow

LEVELS = ["normalize", "resize", "decode"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CROP = {"type": "random_resized_crop", "size": 96, "interpolation": "antialias"}
IMAGENET = {
    "order": {"type": "shuffle"},
    "transforms": [
        CROP,
        {"type": "flip"},
        {"type": "erase"},
        {"type": "one_of", "choices": [[{"type": "mixup"}], [{"type": "cutmix"}]]},
    ],
    "output": {"normalize": "imagenet"},
}
each_level = pytest.mark.parametrize("offload", LEVELS)


def pictures_of(batch):
    views = [view for own in batch.views.values() for view in own] or [batch]
    return [one for view in views for one in (view.images, *view.maps.values()) if one.ndim == 4]


def all_but_pictures(batch):
    views = [view for own in batch.views.values() for view in own] or [batch]
    fields = [
        {k: v for k, v in vars(view).items() if k not in ("images", "maps", "views") and k[0] != "_"} for view in views
    ]
    return fingerprint([fields, [one for view in views for one in view.maps.values() if one.ndim == 3]])


def levels_apart(ours, theirs, gain=58):
    """The largest mean difference of an image. `gain` takes the values to grey levels."""
    pairs = list(zip(pictures_of(ours), pictures_of(theirs), strict=True))
    pairs = [(one.float().cpu(), torch.as_tensor(other).float()) for one, other in pairs]
    assert all(torch.equal(one.isnan(), other.isnan()) for one, other in pairs)  # the shapes too
    return gain * max(float((one - other).nan_to_num().abs().mean((1, 2, 3)).max()) for one, other in pairs)


def offloaded(settings, offload, **options):
    with Loader(settings, device=DEVICE, offload=offload, **options) as loader:
        return list(loader), loader.stats()["streams"]["train"]


def all_steps(program):
    for step in program.steps:
        yield from [step, *(all_steps(step.other) if hasattr(step, "other") else ())]


on_the_device = st.lists(placing | affine(fills | st.just([9, 99, 199])) | mixing | transform("erase"), max_size=4)


@settings(max_examples=int(os.environ.get("EXAMPLES", 150)))
@given(kinds, on_the_device | chains, outputs, st.sampled_from([*LEVELS, "decode"]), st.integers(0, 100))
def test_every_level_gives_what_the_reference_does(sources, kind, chain, output, offload, seed):  # noqa: F811
    stream = config(sources[kind], 6, transforms=chain, output=output, seed=seed)
    (cpu, programs, info), (batch,) = batch_and_programs(stream), offloaded(stream, offload)[0]
    assert all_but_pictures(batch) == all_but_pictures(cpu) and str(batch.images.dtype) == f"torch.{cpu.images.dtype}"
    mean, deviation = map(np.array, info.normalization)
    order = slice(None, None, -1 if output["channels"] == "BGR" else 1)
    for i, (program, (height, width)) in enumerate(zip(programs, cpu.sizes, strict=True)):
        for name, ours, theirs in zip((None, "twin"), pictures_of(batch), pictures_of(cpu), strict=False):
            expected = reference.render(program, name, np.rint(mean * 255)[order])
            expected = expected @ [[0.299], [0.587], [0.114]] if output["channels"] == "gray" else expected[..., order]
            values = [
                one.transpose(1, 2, 0) if output["layout"] == "CHW" else one
                for one in (ours[i].cpu().numpy(), theirs[i])
            ]
            errors, workers = (abs((one[:height, :width] * deviation + mean) * 255 - expected) for one in values)
            steps = [s for s in all_steps(program) if not isinstance(s, Placement) or s.extent != s.crop_size]
            colour_ops = {step.name for step in steps if isinstance(step, ColourOp)}
            # Fixed limits, since a fault that the workers share must not widen them.
            if colour_ops & {"solarize", "posterize", "equalize", "autocontrast", "lift"}:
                assert errors.mean() < 16  # these magnify the roundings before them, even in a flat fill
            else:
                has_ties = any(getattr(step, "interpolation", None) == NEAREST for step in steps)
                assert errors.mean() < (1 if len(steps) <= 2 and not has_ties else 3) and np.mean(errors > 16) < 0.08
            assert errors.mean() < 1.25 * workers.mean() + 0.6 and np.mean(errors > 16) <= np.mean(workers > 16) + 0.02
            # The workers' cubic warp is OpenCV's, whose kernel is not the reference's. The limits above hold for it.
            is_cubic_warp = any(isinstance(step, Warp) and step.interpolation == CUBIC for step in steps)
            if len(steps) <= 1 and not colour_ops and not (is_cubic_warp and workers.max() >= 1.6):
                tied = np.mean(workers > 1.6) * has_ties  # at some ratios, whole rows of centres lie between two pixels
                assert np.mean(errors > 1.6) < (0.002 if workers.max() < 1.6 else 0.05 + tied)
            assert not values[0][height:].any() and not values[0][:, width:].any()


@each_level
def test_every_level_gives_torchs_own_resize_crop_and_flip_of_a_sharp_image(tmp_path, offload):
    pixels = picture(tmp_path / "noise.png", 100, 80)
    chain = [
        {"type": "resize", "size": [120, 150]},
        {"type": "center_crop", "size": 96},
        {"type": "flip", "horizontal": 1},
    ]
    stream = config({"type": "folder", "path": str(tmp_path)}, 1, transforms=chain, output={"normalize": "none"})
    (batch,), figures = offloaded(stream, offload)
    resized = torch.nn.functional.interpolate(
        torch.tensor(pixels).permute(2, 0, 1)[None].float(), (120, 150), mode="bilinear"
    )
    assert (batch.images.cpu() - resized[..., 12:108, 27:123].flip(3)).abs().max() < 1.6
    assert figures["device_share"]["normalize" if offload == "normalize" else "resize"] == 1


def test_each_filter_puts_a_sharp_image_where_the_reference_does(tmp_path):
    """The property test's images are smooth and its limits allow for ties, so a shift of a pixel could pass there."""
    picture(tmp_path / "noise.png", 100, 80)
    for step, interpolation in product(
        ({"type": "resize", "size": [101, 113]}, {"type": "affine", "degrees": 40}), ("nearest", "linear", "cubic")
    ):
        chain = [step | {"interpolation": interpolation}, {"type": "flip", "horizontal": 1}]
        stream = config({"type": "folder", "path": str(tmp_path)}, 1, transforms=chain, output=RAW)
        (program,), ((batch,), figures) = batch_and_programs(stream)[1], offloaded(stream, "resize")
        errors = abs(batch.images[0].cpu().numpy() - reference.render(program, None, np.zeros(3)))
        assert figures["device_share"]["resize"] == 1 and np.mean(errors > 1.6) < 0.03, chain


def test_the_triton_kernel_passes_the_same_test_under_its_interpreter():
    pytest.importorskip("triton")
    variables = os.environ | {"TRITON_INTERPRET": "1", "EXAMPLES": "40", "CUDA_VISIBLE_DEVICES": ""}
    tests = "the_reference_does or dtype_and_channels_last or which_painter"
    assert "6 passed" in run(sys.executable, "-m", "pytest", "--slow", "-q", __file__, "-k", tests, env=variables)


def test_which_painter_runs():
    assert has_kernel("cpu") == bool(os.environ.get("TRITON_INTERPRET"))
    assert has_kernel("cuda") == bool(find_spec("triton"))


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_triton_kernel_compiles_for_a_gpu(dtype, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from prefetch.torch.offload import kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*u8", "i32", "*fp64", "i32", "*fp32", "*fp32", f"*{dtype}", "i32", "i32", *["constexpr"] * 3]
    constants = {"channels": 3, "is_planar": dtype == "fp32", "side": 16}
    source = triton.compiler.ASTSource(kernel._paint, dict(zip(kernel._paint.arg_names, types, strict=True)), constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize("dtype", [torch.float32, "float16", torch.bfloat16])
def test_dtype_and_channels_last(photos, dtype):
    stream = config(photos, 20, **IMAGENET)
    (batch,), (expected,) = offloaded(stream, "decode", dtype=dtype, channels_last=True)[0], epoch(stream)
    assert str(dtype) in str(batch.images.dtype) and batch.images.is_contiguous(memory_format=torch.channels_last)
    assert levels_apart(batch, expected) < 1.5


@pytest.mark.parametrize("name", NAMES)
def test_every_source_and_transform_gives_the_same_samples_at_every_level(streams, name):  # noqa: F811
    stream = {"runtime": {"workers": 0}, "streams": {"train": streams[name]}}
    plain = prefetch.Loader(stream)
    expected = list(plain.steps(2))
    if expected[0].images.ndim == 5:
        with pytest.raises(ConfigError, match="are for single images"):
            next(Loader(stream, device=DEVICE, offload="resize").steps(1))
        return
    for offload in LEVELS:
        loader = Loader(stream, device=DEVICE, offload=offload)
        for ours, theirs in zip(loader.steps(2), expected, strict=True):
            assert all_but_pictures(ours) == all_but_pictures(theirs) and levels_apart(ours, theirs, 1) < 2
        assert loader.state_dict() == plain.state_dict()


@each_level
def test_photos_agree_within_the_stated_tolerance(coco, offload):
    crop = IMAGENET | {"transforms": [CROP | {"size": 224}, *IMAGENET["transforms"][1:]]}
    for stream in (
        config(coco, 10, **AUGMENTED | {"transforms": [{"type": "resize", "short_edge": 500}]}),
        config(coco, 10, **crop),
    ):
        for ours, theirs in zip(offloaded(stream, offload)[0], epoch(stream), strict=True):
            assert levels_apart(ours, theirs) < {"normalize": 0.35, "resize": 0.5, "decode": 3}[offload]


@each_level
def test_workers_ranks_and_resuming_change_no_byte(shapes, offload):
    stream = config(shapes | {"targets": ["masks"]}, 4, **IMAGENET)
    expected = take(Loader(stream, device=DEVICE, offload=offload), 16)
    with Loader(stream | {"runtime": {"workers": 2}}, device=DEVICE, offload=offload) as loader:
        first, resumed = take(loader, 9), Loader(stream, device=DEVICE, offload=offload)
        resumed.load_state_dict(loader.state_dict())
        assert first + take(resumed, 7) == expected
    halves = next(iter(SplitLoader(stream, devices=[DEVICE] * 2, offload=offload)))
    assert torch.equal(
        torch.cat([half.images for half in halves]), next(iter(Loader(stream, device=DEVICE, offload=offload))).images
    )


def test_a_remote_worker_changes_no_byte_and_an_empty_shard_has_its_shape(photos, spawn, tmp_path):
    assert cli("keys", tmp_path / "keys").code == 0
    remote, seen = {"listen": f"127.0.0.1:{free_port()}", "keys": str(tmp_path / "keys")}, []
    with Loader(
        config(photos, workers=1, runtime={"remote": remote}, **IMAGENET), device=DEVICE, offload="decode"
    ) as loader:
        spawn(*PREFETCHD, "worker", remote["listen"], "--keys", remote["keys"], "--workers", 1)
        while not any(worker["shards"] > 4 for worker in loader.stats()["workers"][1:]):
            loader.set_epoch(0)  # so that all is asked for at once, and the local worker cannot take it all
            seen.append(take(loader, 4))
    expected = take(Loader(config(photos, **IMAGENET), device=DEVICE, offload="decode"), 4)
    assert all(steps == expected for steps in seen)
    last = list(Loader(config(photos, transforms=[CROP]), rank=1, world_size=2, device=DEVICE, offload="decode"))[-1]
    assert last.images.shape == (0, 3, 96, 96)


def test_status_says_what_the_device_does_and_what_stays(photos):
    figures = offloaded(config(photos, **IMAGENET), "decode")[1]
    assert figures["offload"] == "decode" and not figures["kept_in_workers"]
    assert figures["device_share"] == pytest.approx({"normalize": 1, "resize": 1, "decode": 1})
    figures = offloaded(config(photos, transforms=[CROP, {"type": "grayscale"}]), "decode")[1]
    assert figures["kept_in_workers"] == ["colour changes and filters"] and figures["device_share"]["decode"] == 0


def test_the_smaller_side_of_a_resize_is_sent(photos):
    def bytes_an_image(size):
        with Loader(
            config(photos, 21, workers=1, transforms=[{"type": "resize", "size": size}]), offload="resize"
        ) as loader:
            loader._self_check._has_passed = True  # a batch that is checked is also sent whole
            batch = next(iter(loader))
            return 1e6 * loader.stats()["streams"]["train"]["mb_per_image"], 3 * batch.original_sizes.prod(
                1
            ).float().mean()

    enlarged, original = bytes_an_image(300)
    assert original < enlarged < original + 2000 and bytes_an_image(66)[0] < 3 * 66 * 66 + 2000


def test_the_worker_decodes_what_a_gpu_would_misread(data, tmp_path):
    files = [
        *data.glob("formats/exif/*.jpg"),
        *(f for f in data.glob("formats/pillow/*") if f.suffix in (".jpg", ".webp", ".bmp")),
    ]
    photo = Image.open(files[0])
    for name, options in {
        "progressive": {"progressive": True},
        "rgb": {"keep_rgb": True, "subsampling": 0},
        "plain": {},
    }.items():
        photo.convert("RGB").save(tmp_path / f"{name}.jpg", **options)
    for names, share in (
        (["progressive.jpg", "rgb.jpg", *(f for f in files if "_6" in f.name or "cmyk" in f.name.lower())], 0),
        (["plain.jpg"], 1),
        (files, None),
    ):
        (tmp_path / "list.txt").write_text("\n".join(map(str, names)))
        stream = config(
            {"type": "list", "path": str(tmp_path / "list.txt")}, 99, transforms=[{"type": "resize", "size": 200}]
        )
        (batch,), figures = offloaded(stream, "decode")
        assert levels_apart(batch, epoch(stream)[0], 1) < 2 and share in (None, figures["device_share"]["decode"])


def test_a_damaged_file_is_named_or_substituted_as_ever(own_photos):
    file = Path(own_photos["path"], "b/08.jpg")
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3] + b"\xff\xd9")
    whole = {"transforms": [{"type": "resize", "size": 96}]}
    with pytest.raises(SampleError, match=r"b/08\.jpg: it cannot be decoded"):
        offloaded(config(own_photos, workers=1, **whole), "decode")
    with pytest.warns(DataWarning, match=r"b/08\.jpg"):
        stream = config(own_photos, on_error="substitute", tail="drop", **whole)
        assert list(map(all_but_pictures, offloaded(stream, "decode")[0])) == list(map(all_but_pictures, epoch(stream)))


def test_a_file_that_is_damaged_after_its_first_use_is_named(own_photos):
    file = Path(own_photos["path"], "b/08.jpg")
    stream, data = config(own_photos, 21, workers=1, transforms=[{"type": "resize", "size": 96}]), file.read_bytes()
    with Loader(stream, device=DEVICE, offload="decode") as loader, pytest.raises(SampleError, match=r"b/08\.jpg"):
        for step, _ in enumerate(loader.steps(300)):
            if step == 0:
                file.with_suffix(".new").write_bytes(data[:-200] + b"\xff\xd9" + data[-198:])
                file.with_suffix(".new").replace(file)


def test_convert_keeps_the_types_of_a_batch_that_it_only_moves():
    from torchvision import tv_tensors

    def collate(_):
        boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9))
        return UserDict(boxes=boxes, labels=torch.ones(1))

    loader = torch.utils.data.DataLoader(range(2), collate_fn=collate)
    batch = next(iter(convert(loader, offload="resize")))
    assert type(batch) is UserDict and batch["boxes"].canvas_size == (8, 9) and batch["labels"].tolist() == [1]
    assert next(iter(convert(loader, device="meta")))["labels"].is_meta


def test_each_file_is_decoded_by_the_workers_only_once(photos):
    with Loader(config(photos, 21, workers=1, **IMAGENET), device=DEVICE, offload="decode") as loader:
        assert len(list(loader.steps(5))) == 5
        assert loader.stats()["streams"]["train"]["decodes"] == 21 + 21  # and once more to check the first batch


def test_the_work_is_off_the_training_thread_and_does_not_grow_with_the_batch(shapes, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    from prefetch.shard.masks import PackedMasks

    operations, threads, unpack, paint = [], set(), PackedMasks.unpack, Painter.painted

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            operations[-1] += 1
            return function(*arguments, **options or {})

    def counted(*arguments):
        operations.append(0)
        with Counting():
            return paint(*arguments)

    monkeypatch.setattr(Painter, "painted", counted)
    monkeypatch.setattr(PackedMasks, "unpack", lambda masks: threads.add(threading.current_thread()) or unpack(masks))
    for size in (2, 24):
        stream = config(shapes | {"targets": ["masks"]}, size, transforms=[{"type": "resize", "size": 400}])
        with Loader(stream, device=DEVICE, offload="resize") as loader:
            batch = next(iter(loader))
    assert len(set(operations)) == 1 and threads and threading.current_thread() not in threads
    assert len({rows.untyped_storage().data_ptr() for target in batch.targets for rows in target.values()}) == 1


def test_an_error_comes_at_its_own_step_and_a_fork_goes_on(photos, tmp_path):
    with Loader(
        config(python_source("Faulty", fault="bug", marks=str(tmp_path)), workers=1), offload="resize"
    ) as loader:
        assert len(list(loader.steps(3))) == 3
        with pytest.raises(SampleError, match="a bug of the user's"):
            next(loader.steps(1))
    script = f"""
import os, torch, prefetch.torch
torch.set_num_threads(1)
loader = prefetch.torch.Loader({config(photos, workers=1, **IMAGENET)}, offload="resize")
next(loader.steps(1))
child = os.fork()
os.write(1, f"{{next(loader.steps(1)).images.sum()}} ".encode())
os.wait() if child else os._exit(0)
"""
    first, second = run(sys.executable, "-c", script, timeout=100).split()
    assert first == second


@pytest.mark.parametrize(
    "options", [{"offload": "all"}, {"dtype": "bfloat16"}, {"offload": "resize", "dtype": torch.int8}]
)
def test_settings_that_cannot_be_used_are_refused(photos, options):
    with pytest.raises(ConfigError, match=r"choices|offload="):
        Loader(config(photos), **options)


@each_level
@pytest.mark.parametrize("workers", [0, 2])
def test_convert_takes_offload(photos, offload, workers, capsys):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    chain = v2.Compose([v2.RandomResizedCrop(96), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    loader, runs = (
        torch.utils.data.DataLoader(
            torchvision.datasets.ImageFolder(photos["path"], chain), 8, True, num_workers=workers
        ),
        [],
    )
    for options in ({}, {"offload": offload, "dtype": "bfloat16"}):
        converted = convert(loader, **options)
        torch.manual_seed(0)
        runs.append(list(converted))
    for (theirs, labels), (ours, own_labels) in zip(*runs, strict=True):
        assert ours.dtype == torch.bfloat16 and ours.device.type == own_labels.device.type == DEVICE
        assert torch.equal(labels, own_labels.cpu()) and (ours.cpu() - theirs).abs().mean() < 1.5 / 255
    assert "Nothing is offloaded" not in capsys.readouterr().err
    chain.transforms.append(lambda image: image * 2)
    assert (
        next(iter(convert(loader, offload=offload)))[0].max() > 1 and "Nothing is offloaded" in capsys.readouterr().err
    )


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@each_level
def test_ten_thousand_batches_beside_a_busy_gpu_are_all_within_the_tolerance(photos, offload):
    stream, weights = config(photos, workers=4, **IMAGENET), torch.randn(2048, 2048, device="cuda")
    with Loader(stream, device="cuda", offload=offload) as ours, prefetch.Loader(stream) as theirs:
        for batch, expected in zip(ours.steps(10_000), theirs.steps(10_000), strict=True):
            weights = (weights @ weights).tanh()
            assert levels_apart(batch, expected) < 3


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU keeps up")
def test_the_verdict_and_the_trace_name_a_device_that_cannot_keep_up(photos, spawn, tmp_path):
    with Loader(config(photos, workers=1, transforms=[{"type": "resize", "size": 700}]), offload="resize") as loader:
        report = wait_for(
            lambda: take(loader, 2) and (now := loader.stats())["verdict"]["code"] == "device" and now, 60
        )
        tracer = spawn(*PREFETCHD, "trace", report["pid"], "--seconds", 2, "--output", tmp_path / "t.json")
        wait_for(lambda: take(loader, 4) and tracer.poll() is not None, 60)
    assert 'offload="normalize"' in report["verdict"]["text"]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert any(event["name"] == "device" and event["dur"] > 0 for event in events)
