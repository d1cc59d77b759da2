import pytest

from prefetch import ConfigError, Loader
from prefetch.config.loading import load_config
from tests.kit import ROOT, config

SOURCE = {"type": "folder", "path": "images"}
TEXT = "streams:\n  train:\n    source: {type: folder, path: bilder-ä}\n    batch_size: 4\n"


@pytest.mark.parametrize("preset", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_preset_loads(preset):
    assert "train" in load_config(preset).streams


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ({"batchsize": 4}, "streams.train.batchsize is not a known key. Did you mean batch_size?"),
        ({"tail": "dorp"}, "Did you mean drop?"),
        ({"seed": -1}, "streams.train.seed is -1"),
        ({"transforms": [{"type": "resise"}]}, "transforms.0.type is 'resise'. Did you mean resize?"),
        ({"transforms": [{"type": "resize"}]}, "give either short_edge"),
        ({"transforms": [{"type": "resize", "size": [1, 2, 3]}]}, "transforms.0.size is [1, 2, 3]"),
        ({"transforms": [{"type": "flip"}, {"type": "materialize"}]}, "flip differs between epochs"),
        ({"transforms": [{"type": "one_of", "choices": [[{"type": "materialize"}]]}]}, "Move it before one_of"),
        ({"transforms": ["flip"]}, "Write it as {type: flip}"),
        ({"source": SOURCE | {"maps": {"m": {"path": "m", "scale": 2}}}}, "source.maps.m: scale is for kind: values"),
        ({"transforms": [{"type": "flip"}, {"type": "mosaic", "size": 64}]}, "mosaic must come first"),
        ({"transforms": [{"type": "flip", "epochs": [5, 5]}]}, "holds no epoch"),
        ({"output": {"dtype": "uint8", "normalize": "imagenet"}}, "uint8 cannot be normalised"),
        ({"output": {"normalize": {"mean": 123.7, "std": 58.4}}}, "its unit is 0 to 1"),
        ({"on_error": "substitute"}, "under tail: short"),
        ({"on_error": "substitute", "tail": "pad"}, "under tail: pad"),
        ({"source": {"type": "coco", "images": "x"}}, "needs the key annotations"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_with_its_remedy(stream, message):
    with pytest.raises(ConfigError) as caught:
        load_config(config(**{"source": SOURCE} | stream))
    assert message in str(caught.value)


def test_paths_start_at_the_file_and_set_overrides_anything(tmp_path):
    (tmp_path / "cats.yaml").write_text(TEXT + "    transforms: [{type: flip}]\n")
    overrides = ["streams.train.batch_size=32", "runtime.workers=3", "streams.train.transforms.0.vertical=1"]
    loaded = load_config(tmp_path / "cats.yaml", overrides)
    stream = loaded.streams["train"]
    assert (loaded.name, loaded.runtime.workers, stream.source.path) == ("cats", 3, tmp_path / "bilder-ä")
    assert (stream.batch_size, stream.transforms[0].vertical) == (32, 1)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("4", "'4'").encode(),
    ],
    ids=["CRLF", "BOM", "UTF-16", "quoted number"],
)
def test_a_config_as_editors_save_it_is_the_clean_config(tmp_path, content):
    (file := tmp_path / "a.yaml").write_text(TEXT)
    clean = load_config(file)
    file.write_bytes(content)
    assert load_config(file) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "    batch_size: 8\n", "'batch_size' is given twice, on line 5"),
        (TEXT.replace("    batch", "\tbatch"), "line 4 is not valid YAML"),
        ("", "holds no settings"),
        ("format: 2\n" + TEXT, "format 2, and this release reads 1"),
        ("streams: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(5),
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "a.yaml")


def test_an_unknown_stream_names_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean train"):
        Loader(config(SOURCE), "trian")
