"""Frame n is the nth frame that a plain decode from the start shows."""

import shutil
import sys

import av
import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

import prefetch
from prefetch import ConfigError, Loader, SampleError
from prefetch.config.loading import load_config
from prefetch.system import object_storage as client
from prefetch.system.inputs import Surroundings, stamp
from prefetch.workers.indexing.build import build_index
from prefetch.workers.recorder import Recorder
from prefetch.workers.video import decoder, probing
from prefetch.workers.video.files import VideoFile
from prefetch.workers.video.frame_table import FrameTable
from tests.kit import RAW, cli, cli_json, config, epoch, fingerprint, run, saved, take, undisturbed, whole, with_runtime
from tests.object_server import MINIO, object_storage
from tests.packed import parquet
from tests.videos import class_folders, plain_decode, scene, write_video

SHUFFLE = {"type": "shuffle"}
UNEVEN = np.random.default_rng(0).integers(10, 120, 40).cumsum() + 700
X264, X265 = "b-adapt=0:scenecut=0:keyint=12:", "log-level=none:pools=none:b-adapt=0:scenecut=0:keyint=12:"
KINDS = {
    "closed.mp4": {},
    "open.mp4": {"options": {"x264-params": X264 + "open-gop=1:bframes=4"}},
    "open.mkv": {"options": {"x264-params": X264 + "open-gop=1:bframes=4"}, "times": UNEVEN},
    "uneven.mp4": {"times": UNEVEN},
    "refresh.mp4": {"options": {"x264-params": X264 + "intra-refresh=1"}},
    "interlaced.mp4": {"options": {"x264-params": X264 + "interlaced=1"}},
    "fragments.mp4": {"container": {"movflags": "frag_keyframe+empty_moov"}},
    "open_hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265 + "open-gop=1:bframes=4"}},
    "layers_hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265 + "temporal-layers=3:bframes=3"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}, "times": UNEVEN},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "h264.avi": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "open.ts": {"options": {"x264-params": X264 + "open-gop=1:bframes=4"}},
    "mpeg2.mpg": {"codec": "mpeg2video"},
    "h264.flv": {},
    "mjpeg.mov": {"codec": "mjpeg", "options": {}, "pix_fmt": "yuvj420p"},
}
PUBLIC = [
    "av1_video.mkv", "bt601_full_range.mp4", "demo.mp4", "discard_first_keyframe.mp4", "flipping_a_pancake.mkv",
    "nasa_13013.mp4", "nasa_13013_hdr.mp4", "no_duration.webm", "test.avi", "test.mp4", "test_non_zero_start.mp4",
    "video_0.mov", "video_90.mov", "video_180.mov", "video_270.mov",
]  # fmt: skip


def clips(folder, **video):
    return {"type": "folder", "path": str(folder), "video": video}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Its folder, and each video's frames by its name."""
    folder = tmp_path_factory.mktemp("videos")
    class_folders(folder, 6)
    return folder, {str(file.relative_to(folder)): plain_decode(file) for file in sorted(folder.rglob("*.mp4"))}


def assert_right_frames(batches, expected):
    for batch in batches:
        for clip, name, numbers, (height, width) in zip(
            batch.images, batch.names, batch.extras["frames"], batch.sizes, strict=True
        ):
            assert np.array_equal(clip[..., :height, :width, :], expected[name][numbers]), (name, numbers)


def assert_every_seek_is_right(path, most=40):
    """Each frame by a seek of its own. Of a long video, those around each keyframe and some others."""
    expected, file = plain_decode(path), VideoFile.at(str(path), stamp(path))
    with probing.hearing_errors():
        table = FrameTable.from_bytes(probing.probe(file, None, lambda: None).to_bytes())
    assert table.frame_count == len(expected)
    numbers = set(range(len(expected)))
    if len(expected) > most:
        near_keys = (table.shows[table.keys, None] + np.arange(-2, 3)).ravel().tolist()
        numbers &= {*near_keys, *range(0, len(expected), len(expected) // 5), len(expected) - 1}
    converter, moving = decoder.Converter(), decoder.Decoder(file, table, lambda: None)
    for number in np.random.default_rng(0).permutation(sorted(numbers)).tolist():
        for one in (decoder.Decoder(file, table, lambda: None), moving):
            assert np.array_equal(converter.rgb(one.frame(number, ()), table.facts), expected[number]), number
    for video in ({"frames": 1, "start": "all"}, {"frames": 4, "stride": 3, "start": "all"}):
        batches = epoch(config(clips(path.parent, **video), 7, output=RAW))
        assert_right_frames(batches, {path.name: expected})
        numbers = np.concatenate([batch.extras["frames"].ravel() for batch in batches]).tolist()
        wanted = list(range(0, len(expected), video.get("stride", 1)))
        assert numbers == wanted + [len(expected) - 1] * (-len(wanted) % video["frames"])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "open.mp4")) for name in KINDS]
)
def test_every_seek_in_a_generated_video_gives_the_frame_of_a_plain_decode(name, tmp_path):
    assert_every_seek_is_right(write_video(tmp_path / "in" / name, **KINDS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_seeks_in_a_real_video_give_the_frames_of_a_plain_decode(name, data, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).symlink_to(data / "video" / name)
    assert_every_seek_is_right(tmp_path / "in" / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["late.ts", "late.mkv", "no_order.mp4"])
def test_a_copy_that_starts_between_keyframes_or_has_lost_its_order_is_right(name, tmp_path):
    (tmp_path / "in").mkdir()
    with av.open(write_video(tmp_path / "a.mp4")) as given, av.open(tmp_path / "in" / name, "w") as copy:
        stream = copy.add_stream_from_template(given.streams.video[0])
        for packet in list(given.demux())[5 * ("late" in name) : -1]:
            packet.stream, packet.pts = stream, packet.pts if "late" in name else packet.dts
            copy.mux(packet)
    assert_every_seek_is_right(tmp_path / "in" / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_open_groups_of_pictures_can_start_a_copy_and_a_seek(name, tmp_path, monkeypatch):
    original = write_video(tmp_path / "a.mp4", 60, **KINDS["open.mp4"])
    (tmp_path / "in").mkdir()
    with av.open(original) as given, av.open(tmp_path / "in" / name, "w") as copy:
        stream = copy.add_stream_from_template(given.streams.video[0])
        for packet in list(given.demux())[11:-1]:
            packet.stream = stream
            copy.mux(packet)
    assert_every_seek_is_right(tmp_path / "in" / name, 60)
    keys, restart = [], decoder.Decoder._restart
    monkeypatch.setattr(
        decoder.Decoder, "_restart", lambda *given, **more: keys.append(given[1]) or restart(*given, **more)
    )
    original.replace(tmp_path / "in" / name)
    whole(clips(tmp_path / "in", frames=8))
    assert keys == [2]


@pytest.mark.parametrize(
    ("rotation", "upright"),
    [((90,), np.rot90), ((180,), lambda a: a[::-1, ::-1]), ((-90,), lambda a: np.rot90(a, -1)), ((0, True), np.fliplr)],
)
def test_rotation_and_mirroring_are_applied(rotation, upright, tmp_path):
    write_video(tmp_path / "in/a.mp4", 1, rotation=rotation)
    batch = whole(clips(tmp_path / "in", frames=1), output=RAW)
    assert np.array_equal(batch.images[0], upright(plain_decode(write_video(tmp_path / "b.mp4", 1))[0]))
    assert batch.original_sizes.tolist() == [list(batch.images.shape[1:3])]


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("is_full", [False, True])
def test_the_colour_range_and_the_matrix_are_applied(name, matrix, red, blue, is_full, tmp_path):
    colour = np.array([200, 60, 30])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[[2, 0]] - luma) / (2 - 2 * np.array([blue, red]))
    levels = [luma, *(chroma + 128)] if is_full else [16 + luma * 219 / 255, *(chroma * 224 / 255 + 128)]
    frame = av.VideoFrame(64, 48, "yuv420p")
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(bytes([round(level)]) * plane.buffer_size)
    codec = {"codec": "libvpx-vp9", "options": {"lossless": "1"}} if "webm" in name else {"options": {"qp": "1"}}
    write_video(tmp_path / "in" / name, frames=[frame], colorspace=matrix, color_range=1 + is_full, **codec)
    assert abs(whole(clips(tmp_path / "in", frames=1), output=RAW).images - colour).max() <= 3


def test_a_shuffled_stream_takes_random_clips_and_another_the_middle_one(videos):
    folder, expected = videos
    with Loader(config(clips(folder, frames=4, stride=2), 6, order=SHUFFLE, output=RAW)) as loader:
        batches = list(loader.steps(8))
    assert_right_frames(batches, expected)
    assert batches[0].images.shape == (6, 4, 64, 64, 3) and (np.diff(batches[0].extras["frames"]) == 2).all()
    assert len({batch.extras["frames"][batch.names.index("a/4.mp4"), 0] for batch in batches}) > 3
    batch = whole(clips(folder, frames=4, stride=2))
    assert batch.images.shape == (6, 4, 3, 64, 64) and batch.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert batch.extras["frames"][:, 0].tolist() == [(len(frames) - 7) // 2 for frames in expected.values()]


def test_even_clips_span_the_video_and_a_short_video_repeats_its_last_frame(videos):
    batch = whole(clips(videos[0], frames=4, stride=5, clips=3), output=RAW)
    assert_right_frames([batch], videos[1])
    assert batch.names[:4] == ["a/0.mp4"] * 3 + ["a/2.mp4"] and batch.ids[:4] == [0, 0, 0, 1]
    assert batch.extras["frames"][:3].tolist() == [[0, 5, 10, 13]] * 3
    assert batch.extras["frames"][3:6].tolist() == [[0, 5, 10, 15], [2, 7, 12, 17], [4, 9, 14, 19]]


def test_fps_takes_the_frame_that_shows_at_each_time(tmp_path):
    expected = plain_decode(write_video(tmp_path / "in/a.mkv", times=UNEVEN))
    batch = whole(clips(tmp_path / "in", frames=1, fps=10, start="all"), output=RAW)
    times = UNEVEN - UNEVEN[0]
    shown = [int((times <= time + 1).sum()) - 1 for time in range(0, 2 * times[-1] - times[-2] - 1, 100)]
    assert batch.extras["frames"].tolist() == shown and np.array_equal(batch.images, expected[shown])


def test_fps_goes_through_joined_recordings_whose_times_start_again(tmp_path):
    parts = [write_video(tmp_path / f"{seed}.mpg", 20, codec="mpeg2video", seed=seed).read_bytes() for seed in (1, 2)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.mpg").write_bytes(b"".join(parts))
    assert whole(clips(tmp_path / "in", frames=1, fps=25, start="all")).extras["frames"].tolist() == list(range(40))


def test_a_detector_gets_every_frame_once_over_all_ranks_in_one_pass(videos, monkeypatch):
    folder, expected = videos
    settings = config(clips(folder, frames=1, start="all"), 9, transforms=[{"type": "letterbox", "size": 32}])
    batches = [batch for rank in range(3) for batch in epoch(settings, rank=rank, world_size=3)]
    seen = [pair for batch in batches for pair in zip(batch.names, batch.extras["frames"].tolist(), strict=True)]
    assert sorted(seen) == [(name, number) for name, frames in expected.items() for number in range(len(frames))]
    assert batches[0].images.shape == (3, 3, 32, 32)
    assert batches[0].to_original(0, [[0, 4, 32, 28]]).tolist() == [[0, 0, 64, 48]]
    starts, read_directly = [], decoder._read_directly
    monkeypatch.setattr(decoder, "_read_directly", lambda *given: starts.append(given[2]) or read_directly(*given))
    epoch(settings)
    assert starts.count(0) == len(expected) and len(starts) <= sum(-(-len(one) // 8) for one in expected.values())


def test_workers_begin_their_runs_of_every_frame_just_after_keyframes(tmp_path):
    for name, count in (("a.mp4", 20), ("b.mp4", 27)):
        write_video(tmp_path / name, count, options={"g": "8", "bf": "3", "sc_threshold": "0"})
    settings = config(clips(tmp_path, frames=1, start="all") | {"labels": "none"}, 3)
    distances = [number % 8 for count in (20, 27) for number in range(count)][::3]
    starts = {step for step, distance in enumerate(distances) if distance < 3}
    assert build_index(load_config(settings), Surroundings.here(), Recorder())["train"].info.cheap_starts == starts
    assert list(map(fingerprint, epoch(with_runtime(settings, workers=3)))) == list(map(fingerprint, epoch(settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        [{"type": "random_resized_crop", "size": 40}, {"type": "flip"}, {"type": "color_jitter", "contrast": 0.5}],
        [{"type": "rand_augment"}, {"type": "erase"}, {"type": "mixup"}, {"type": "cutmix"}],
        [{"type": "mosaic", "size": 64, "recent": 4}],
        [{"type": "python", "function": "tests.user_code:noisy"}, {"type": "mixup"}],
    ],
)
def test_each_frame_of_a_clip_is_what_the_same_transforms_make_of_it_as_an_image(steps, videos, tmp_path):
    folder, expected = videos
    views = {"small": {"count": 2, "transforms": [{"type": "random_resized_crop", "size": 24}]}}
    stream = {"order": SHUFFLE, "transforms": steps, "views": views}
    (batch,) = epoch(config(clips(folder, frames=3, stride=4, start="even"), 6, **stream))
    for place in range(3):
        for name, numbers in zip(batch.names, batch.extras["frames"], strict=True):
            (file := (tmp_path / str(place) / name).with_suffix(".png")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(expected[name][numbers[place]]).save(file)
        (images,) = epoch(config({"type": "folder", "path": str(tmp_path / str(place))}, 6, **stream))
        for ours, theirs in zip(batch.views["small"], images.views["small"], strict=True):
            assert np.array_equal(ours.images[:, place], theirs.images)
        assert np.array_equal(batch.soft_labels, images.soft_labels)


@pytest.mark.slow
def test_for_torchvision_takes_the_padding_off_clips(videos):
    pytest.importorskip("torch")
    from prefetch.torch import Loader

    (batch,) = Loader(config(clips(videos[0], frames=2), 6, output={"normalize": "none"}))
    assert [clip.shape for clip in batch.for_torchvision()[0]] == [(2, 3, 48, 64)] * 3 + [(2, 3, 64, 64)] * 3


def test_a_folder_of_numbered_frames_is_a_video(tmp_path):
    expected = np.array([scene(number, 32, 24) for number in range(12)])
    for name in ("run/first", "walk/second"):
        (tmp_path / name).mkdir(parents=True)
        for number, pixels in enumerate(expected):
            Image.fromarray(pixels).save(tmp_path / name / f"cam2_{number + 1}.png")
    batch = whole(clips(tmp_path, frames=6, stride=2), output=RAW)
    assert (batch.names, batch.labels.tolist()) == (["run/first", "walk/second"], [0, 1])
    assert np.array_equal(batch.images, [expected[::2]] * 2)
    assert np.array_equal(whole(clips(tmp_path / "run/first", frames=1, start="all"), output=RAW).images, expected)
    assert yaml.safe_load(cli("init", "kinetics", tmp_path).out)["streams"]["train"]["source"]["video"]
    with pytest.raises(ConfigError, match=r"video\.fps needs the times"):
        whole(clips(tmp_path, frames=2, fps=5))
    Image.new("RGB", (8, 8)).save(tmp_path / "run/first/cam2_3.png")
    with pytest.raises(SampleError, match=r"run/first: its frame cam2_3\.png has another size"):
        whole(clips(tmp_path, frames=6, stride=2))


@pytest.mark.slow
def test_lists_and_tables_name_videos_or_hold_them(videos, tmp_path):
    folder, expected = videos
    (tmp_path / "a.txt").write_text("".join(f"{name} class {name[0]}\n" for name in expected))
    (tmp_path / "a.csv").write_text("id,label\n" + "".join(f"{name[2]},{name[0]}\n" for name in expected))
    sources = [
        {"type": "list", "path": str(tmp_path / "a.txt"), "root": str(folder)},
        {"type": "table", "path": str(tmp_path / "a.csv"), "root": str(folder), "image": "id", "label": "label"},
        parquet(tmp_path / "a.parquet", [(name, name[0], (folder / name).read_bytes()) for name in expected], 4),
    ]
    for source in sources:
        batch = whole(source | {"video": {"frames": 3, "clips": 2}}, output=RAW)
        assert batch.labels.tolist() == [0] * 6 + [1] * 6
        assert_right_frames([batch], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "first.mp4", "a.mkv", "a.avi", "a.ts"])
@pytest.mark.parametrize("harm", ["cut", "zeros", "empty"])
def test_a_damaged_or_cut_video_is_a_bad_sample_with_its_name(name, harm, tmp_path):
    write_video(tmp_path / "in/good.mp4")
    more = {"container": {"movflags": "faststart"}} if "first" in name else {}
    data = bytearray((file := write_video(tmp_path / "in" / name, 60, (128, 96), **more)).read_bytes())
    middle = len(data) // 2 + 1
    data[middle : middle + 2000] = bytes(2000) if harm == "zeros" else data[middle : middle + 2000]
    file.write_bytes({"cut": data[:middle], "zeros": data, "empty": b""}[harm])
    with pytest.raises(SampleError, match=rf"{name}: it"):
        epoch(config(clips(file.parent, frames=1, start="all"), 50))
    source = clips(file.parent, frames=2, start="even")
    assert list(cli_json("check", saved(config(source), tmp_path))["train"]["errors"]) == [str(file)]
    with pytest.warns(prefetch.DataWarning, match=name):
        (batch,) = epoch(config(clips(file.parent, frames=60), 2, order=SHUFFLE, on_error="substitute"))
    assert batch.names == ["good.mp4"] * 2


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_a_transport_stream_that_is_cut_between_two_frames_is_a_bad_sample(name, tmp_path):
    file = write_video(tmp_path / "in" / name, 12)
    assert len(whole(clips(file.parent, frames=1, start="all"))) == 12
    with av.open(file) as container:
        end = [packet.pos for packet in container.demux()][8]
    file.write_bytes(file.read_bytes()[: end + 100])
    with pytest.raises(SampleError, match=rf"{name}: it is cut short"):
        whole(clips(file.parent, frames=1, start="all"))


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_the_checksum_of_a_frame_reaches_its_right_edge(pixel_format):
    black, marked = np.zeros((2, 32, 48, 3), np.uint8)
    marked[:, -4:] = 255
    frames = [av.VideoFrame.from_ndarray(image, "rgb24").reformat(format=pixel_format) for image in (black, marked)]
    assert decoder.checksum(frames[0]) != decoder.checksum(frames[1])


def test_a_video_that_changes_while_in_use_is_a_bad_sample(tmp_path):
    write_video(tmp_path / "in/a.mp4", 8)
    with Loader(config(clips(tmp_path / "in", frames=2))) as loader:
        list(loader)
        write_video(tmp_path / "in/a.mp4", 8, seed=1)
        with pytest.raises(SampleError, match=r"a\.mp4: it has changed since it was indexed"):
            list(loader)


def test_a_playlist_is_no_video(tmp_path):
    write_video(tmp_path / "in/.b.mp4", 2)
    (tmp_path / "in/a.mp4").write_text("ffconcat version 1.0\nfile .b.mp4\n")
    with pytest.raises(SampleError, match=r"a\.mp4: .*no video of a known kind"):
        whole(clips(tmp_path / "in", frames=1))


def test_the_saved_index_holds_the_frame_tables_for_any_length_of_clip(videos, monkeypatch):
    expected = fingerprint(whole(clips(videos[0], frames=2)))
    monkeypatch.setattr(probing, "probe", None)
    assert fingerprint(whole(clips(videos[0], frames=2))) == expected
    assert len(whole(clips(videos[0], frames=3, clips=2))) == 12


@pytest.mark.parametrize(
    ("video", "stream", "message"),
    [
        ({"frames": 2, "stride": 2, "fps": 5}, {}, "either stride or fps"),
        ({"frames": 2, "start": "all", "clips": 2}, {}, "takes no clips"),
        ({"frames": 5000}, {}, "frames"),
        ({"frames": 2}, {"transforms": [{"type": "materialize"}]}, "materialize is for images"),
        ({"frames": 1000}, {"transforms": [{"type": "resize", "size": 1000}]}, "120,000,000 pixels a clip"),
        (None, {}, "holds videos and no images"),
    ],
)
def test_what_cannot_work_is_refused(video, stream, message, videos):
    with pytest.raises(prefetch.PrefetchError, match=message):
        whole(clips(videos[0]) | {"video": video}, **stream)


@pytest.mark.slow
def test_without_pyav_the_error_names_the_extra(tmp_path):
    write_video(tmp_path / "in/a.mp4", 2)
    script = f"""
import sys, prefetch
sys.modules["av"] = None
try: prefetch.Loader({config(clips(tmp_path / "in", frames=2))})
except prefetch.ConfigError as error: print(error)
"""
    assert "pip install 'prefetchd[video]'" in run(sys.executable, "-c", script)


@pytest.mark.slow
@pytest.mark.parametrize("listing", ["", "train.txt", "train.csv"])
def test_init_recognises_videos_and_preview_draws_strips(listing, videos, tmp_path):
    shutil.copytree(videos[0], tmp_path / "in/videos")
    if listing:
        lines = ["video,label"] * ("csv" in listing) + [f"videos/{name},{name[0]}" for name in videos[1]]
        (tmp_path / "in" / listing).write_text("\n".join(lines))
    result = cli("init", tmp_path / "in")
    assert "videos" in result.err and yaml.safe_load(result.out)["streams"]["train"]["source"]["video"], result.err
    (file := tmp_path / "job.yaml").write_text(result.out)
    assert cli("preview", file, "--out", tmp_path / "p.png").code == 0
    with Loader(file, "train") as loader:
        assert loader.image_shape == (16, 3, 224, 224) and loader.classes == ["a", "b"]
    assert Image.open(tmp_path / "p.png").width == 16 * 100 + 12


@pytest.mark.slow
def test_memory_and_descriptors_stay_flat_over_ten_thousand_clips(tmp_path):
    for name in ("a.mp4", "b.mkv", "c.mp4", "d.webm", "e.avi"):
        codec = {"webm": "libvpx-vp9", "avi": "mpeg4"}.get(name[2:], "libx264")
        write_video(tmp_path / "in" / name, 8, (32, 32), codec, {"g": "4"})
    process, figures = psutil.Process(), []
    source = clips(tmp_path / "in", frames=2, clips=100)
    with Loader(config(source, 100, runtime={"picture_cache_gb": 0}, order=SHUFFLE)) as loader:
        for steps in (10, 100):
            assert sum(map(len, loader.steps(steps))) == 100 * steps
            figures.append((process.memory_info().rss, process.num_fds()))
    assert figures[1][0] - figures[0][0] < 10e6 and figures[1][1] == figures[0][1]


@pytest.mark.slow
def test_object_storage_gives_the_same_clips_whole_and_in_ranges(videos, tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    if not MINIO:
        pytest.skip("needs MinIO's server, `minio`, on the path")
    shutil.copytree(videos[0], tmp_path / "in")
    write_video(tmp_path / "in/a/other.avi", codec="mpeg4")
    (tmp_path / "in/b/frames").mkdir()
    for number in range(5):
        Image.fromarray(scene(number, 32, 24)).save(tmp_path / f"in/b/frames/{number}.png")
    local, far = (config(clips(at, frames=3, stride=2), order=SHUFFLE) for at in (tmp_path / "in", "s3://data/in"))
    expected = undisturbed(local, 6)
    with object_storage(tmp_path / "disk") as storage:
        storage.upload(tmp_path / "in", "in")
        for name, value in storage.variables.items():
            monkeypatch.setenv(name, value)
        client._client.cache_clear()
        with Loader(far | {"runtime": {"workers": 1}}) as loader:
            assert take(loader, 6) == expected
        for module in ("sources.videos", "reading.clip_reader"):
            monkeypatch.setattr(f"prefetch.workers.{module}.SMALL", 0)
        assert undisturbed(far, 6) == expected
    client._client.cache_clear()
