import pytest

from prefetch import ConfigError, Loader
from tests.kit import config, epoch, fingerprint, picture, whole

NAMES = ["a.png", "sub folder/my photo 2.png", "café, 7.png"]
CLEAN = "a.png 3\nsub folder/my photo 2.png 0\ncafé, 7.png 12\n"


@pytest.fixture
def listed(tmp_path):
    for number, name in enumerate(NAMES):
        picture(tmp_path / name, 20 + number)

    def source(text, encoding="utf-8"):
        (tmp_path / "list.txt").write_bytes(text.encode(encoding))
        return {"type": "list", "path": str(tmp_path / "list.txt")}

    return source


def test_a_list_gives_its_names_and_labels(listed):
    batch = whole(listed(CLEAN))
    assert (batch.names, batch.labels.tolist(), batch.sizes[:, 1].tolist()) == (NAMES, [3, 0, 12], [20, 21, 22])
    assert whole(listed("\n".join(NAMES))).labels is None


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        "\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.strip(),
        CLEAN.replace("png ", "png\t"),
        CLEAN.replace("png ", "png,"),
        CLEAN.replace("/", "\\"),
        "./" + CLEAN,
        CLEAN.replace("png ", "png,").replace("\n", ",\n,,\n"),
        "# made by a script\n" + CLEAN,
        '"a.png";3\n"sub folder/my photo 2.png";0\n"café, 7.png";12.0\n',
    ],
    ids=ascii,
)
def test_a_list_as_people_save_it_is_the_clean_list(listed, text):
    assert fingerprint(whole(listed(text))) == fingerprint(whole(listed(CLEAN)))


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (CLEAN, "utf-16", "Save it as UTF-8"),
        (CLEAN, "cp1252", "Save it as UTF-8"),
        ("path,label\n" + CLEAN, "utf-8", "line 1 has no label.*header"),
        (CLEAN.replace("12", "1.5"), "utf-8", "line 3: the label '1.5'"),
        ("a.png,cat,checked", "utf-8", "line 1 has more than a path and a label"),
        ("x" * 5000, "utf-8", "limit of 4096"),
        ("\n", "utf-8", "no samples"),
    ],
    ids=range(7),
)
def test_an_unclear_list_names_the_cause(listed, text, encoding, message):
    with pytest.raises(ConfigError, match=message):
        whole(listed(text, encoding))


def test_class_names_in_a_list_are_numbered_in_sorted_order(listed):
    with Loader(config(listed("a.png dog\na.png big cat\n"))) as loader:
        assert (loader.classes, next(iter(loader)).labels.tolist()) == (["big cat", "dog"], [1, 0])


def test_a_folder_is_sorted_and_its_strays_are_ignored(tmp_path):
    for name in ("dog/2.png", "dog/10.png", "cat/deep/1.PNG", ".ipynb_checkpoints/1.png", "dog/.hidden.png"):
        picture(tmp_path / name)
    for name in (".DS_Store", "dog/._2.png", "dog/Thumbs.db"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    batch = whole({"type": "folder", "path": str(tmp_path)})
    assert (batch.names, batch.labels.tolist()) == (["cat/deep/1.PNG", "dog/10.png", "dog/2.png"], [0, 1, 1])


def test_an_image_outside_the_class_folders_is_not_guessed_at(tmp_path):
    picture(tmp_path / "dog/1.png")
    picture(tmp_path / "loose.png")
    with pytest.raises(ConfigError, match=r"loose\.png, which has no class"):
        whole({"type": "folder", "path": str(tmp_path)})


def test_the_reference_stream_numbers_the_classes_of_all(photos, tmp_path):
    picture(tmp_path / "c/1.png")
    settings = config(photos)
    settings["streams"]["val"] = {"source": {"type": "folder", "path": str(tmp_path)}, "batch_size": 1}
    assert epoch(settings, "val")[0].labels.tolist() == [2]
    picture(tmp_path / "d/1.png")
    with pytest.raises(ConfigError, match="class 'd', which the reference stream lacks"):
        Loader(settings, "val")
    assert epoch(settings | {"reference": None}, "val")[0].labels.tolist() == [0]
