"""Labels, classes and columns that could be misread are read rightly, or refused with the cause."""

import io
import json
import tarfile

import numpy as np
import pytest

from prefetch import ConfigError, Loader
from tests.kit import config, noise, npz, picture, said, whole, write


def classes_and_labels(source):
    with Loader(config(source, 1000)) as loader:
        return loader.classes, next(iter(loader)).labels.tolist()


@pytest.fixture
def listed(tmp_path):
    def source(labels):
        path = write(tmp_path, {"a.jpg": None, "list.txt": "".join(f"a.jpg {label}\n" for label in labels)})
        return {"type": "list", "path": f"{path}/list.txt"}

    return source


@pytest.fixture
def table(tmp_path):
    pytest.importorskip("pyarrow")

    def source(text, **keys):
        images = dict.fromkeys(f"{letter}.jpg" for letter in "abcd")
        return {"type": "table", "path": write(tmp_path, images | {"a.csv": text}) + "/a.csv", **keys}

    return source


@pytest.fixture
def column(table):
    return lambda cells, **keys: table(
        "image,k\n" + "".join(f'{name}.jpg,"{cell}"\n' for name, cell in zip("abcd", cells, strict=False)), **keys
    )


@pytest.fixture
def packed(tmp_path):
    picture(tmp_path / "a.jpg")

    def source(members, **keys):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for name, text in members.items() if isinstance(members, dict) else members:
                data = (tmp_path / "a.jpg").read_bytes() if text is None else text.encode()
                header = tarfile.TarInfo(name)
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
        return {"type": "tar", "path": str(tmp_path / "a.tar"), **keys}

    return source


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0", "2", "10", "NA"], "4: the label 'NA' stands for a missing value"),
        (["cat", "nan", "dog"], "2: the label 'nan' stands for a missing value"),
        (["0", "2", "10", "1O"], "4: the label '1O' is no whole number, and the others are"),
        (["0.5", "0.7"], "1: the label '0.5' is not one whole number"),
        (["0 7", "2 7"], "1: the label '0 7' is not one whole number"),
        (["rust", "scab", "rust scab"], "3: the label 'rust scab' looks like several labels"),
        (["leaf rust", "scab", "scab;leaf rust"], "3: the label 'scab;leaf rust' looks like several labels"),
        (["rust", "scab", "rust scab", "leaf spot"], "3: the label 'rust scab' looks like several labels"),
        (["rust", "scab", "rust/scab"], "3: the label 'rust/scab' looks like several labels"),
        (["healthy", "rust|scab"], r"2: the label 'rust\|scab' looks like several labels"),
        (["['rust']", "['scab']"], "1: the label .* looks like several labels"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_labels_that_are_no_classes_are_refused(listed, column, labels, message):
    with pytest.raises(ConfigError, match=f"line {message}"):
        whole(listed(labels))
    with pytest.raises(ConfigError, match=f"row {int(message[0]) + 1}{message[1:]}"):
        whole(column(labels, label="k"))


@pytest.mark.parametrize("labels", [["cat 0", "dog 1"], ["0 cat", "1 dog"], ["cat 0.93", "dog 0.5"]], ids=" ".join)
def test_a_list_with_a_further_column_is_refused(listed, labels):
    with pytest.raises(ConfigError, match="looks like two columns"):
        whole(listed(labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["baseball", "baseball bat", "bat", *(f"car m{number:02}" for number in range(20))],
        ["grade 1", "grade 2"],
        ["Audi 2012", "BMW 2007"],
        ["None", "scratch"],
    ],
    ids=" ".join,
)
def test_names_that_only_resemble_those_are_classes(listed, labels):
    assert classes_and_labels(listed(labels)) == (labels, list(range(len(labels))))


def test_tags_that_never_stand_alone_are_refused(column):
    with pytest.raises(ConfigError, match="looks like several labels"):
        whole(column(["rust,blight", "scab,blight"], label="k"))


@pytest.mark.parametrize("labels", [["fox", "red", "red fox"], ["1.1", "1.2"], ["0", "NA"]], ids=" ".join)
def test_class_names_settles_labels_that_only_look_wrong(listed, column, labels):
    for source in (column(labels, label="k"), listed(labels)):
        with pytest.raises(ConfigError, match="set class_names: true"):
            whole(source)
        assert classes_and_labels(source | {"class_names": True}) == (labels, list(range(len(labels))))


def test_digits_and_letters_are_classes(listed):
    assert said(config(listed("01ABC"), 5), "numbers among names").labels.tolist() == [0, 1, 2, 3, 4]


def test_a_missing_label_in_an_array_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="'nan', which stands for a missing label"):
        whole(npz(tmp_path, noise(2, 5, 5), labels=["cat", "nan"]))


def test_names_that_look_the_same_are_one_class(listed, column, tmp_path):
    names = ["red fox", "red\u00a0fox", "cat", "red  fox\u200b"]
    for source in (listed(names), column(names, label="k"), npz(tmp_path, noise(4, 5, 5), labels=names)):
        assert classes_and_labels(source) == (["cat", "red fox"], [1, 1, 0, 1])
    sources = {"a": listed(["red fox", "ant"]), "b": column(["red\u00a0fox", "cat"], label="k")}
    assert classes_and_labels({"type": "mix", "sources": sources}) == (["ant", "cat", "red fox"], [2, 0, 2, 1])


@pytest.mark.parametrize("missing", ["n/a", "NA", "#DIV/0!", "-"])
def test_a_missing_value_among_numbers_is_nan(column, packed, missing):
    np.testing.assert_equal(whole(column(["1.5", missing, "3"], extras=["k"])).extras["k"], [1.5, np.nan, 3])
    members = {"0.jpg": None, "0.json": '{"k": 1.5}', "1.jpg": None, "1.json": json.dumps({"k": missing})}
    np.testing.assert_equal(whole(packed(members, extras=["json.k"])).extras["json.k"], [1.5, np.nan])


def test_numbers_in_other_spellings_never_turn_a_column_into_texts(column):
    assert whole(column(["\uff11\uff0e\uff15", "\u22122"], extras=["k"])).extras["k"].tolist() == [1.5, -2]
    with pytest.raises(ConfigError, match=r"row 3: k is '\(0\.25\)'"):
        whole(column(["1.5", "(0.25)"], extras=["k"]))


BOXES = {"label": "k", "boxes": {"columns": list("pqrs"), "format": "xyxy"}}


@pytest.mark.parametrize("row", ["-1,-1,-1,-1,-1", "0,0,0,0,background", "NA,NA,NA,NA,NA"])
def test_a_background_row_gives_no_object_and_no_class(table, row):
    source = table(f"image,p,q,r,s,k\na.jpg,1,2,30,40,0\nb.jpg,{row}\n./a.jpg,5,6,30,40,1\n", **BOXES)
    with Loader(config(source)) as loader:
        labels = [target["labels"].tolist() for target in next(iter(loader)).targets]
        assert (loader.classes, labels) == (["0", "1"], [[0, 1], []])


@pytest.mark.parametrize(("label", "message"), [("-1", "row 2 has a box of the class -1"), ("", "empty for every box")])
def test_a_box_without_a_class_is_refused(table, label, message):
    with pytest.raises(ConfigError, match=message):
        whole(table(f"image,p,q,r,s,k\na.jpg,1,2,30,40,{label}\n", **BOXES))


def test_rows_that_differ_only_in_their_label_are_refused(table):
    text = "image,question,k\na.jpg,colour,red\na.jpg,kind,fox\n"
    with pytest.raises(ConfigError, match=r"row 3 names .*a\.jpg again, with another label"):
        whole(table(text, label="k"))
    assert said(config(table(text, label="k", extras=["question"])), "again, used").labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "folders",
    [
        ["train/cat", "train/dog", "test/cat"],
        ["seg_train/cat", "seg_test/cat", "papers", "extra"],
        ["data/Training/cat", "data/Validation/cat"],
        ["train2017", "val2017"],
        ["train/cat", "train/dog", "test1"],
        ["trainval/cat", "test/cat"],
        ["training_set/cat", "holdout/cat"],
        ["TrainImages/cat", "TestImages/cat"],
    ],
    ids=" ".join,
)
def test_splits_are_not_taken_for_classes(tmp_path, packed, folders):
    files = {f"{folder}/1.jpg": None for folder in folders}
    with pytest.raises(ConfigError, match=r"a split is no class\. Add one to `path`, as in \S*[Tt]rain"):
        whole({"type": "folder", "path": write(tmp_path / "set", files)})
    with pytest.raises(ConfigError, match="a split is no class"):
        whole(packed(files))


def test_the_parent_of_a_single_split_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="the subfolder train, and a split is no class"):
        whole({"type": "folder", "path": write(tmp_path, {"train/cat/1.jpg": None, "train/dog/1.jpg": None})})


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["bullet train", "test tube"], ["invalid", "valid"]], ids=" ".join
)
def test_classes_that_only_sound_like_splits_are_classes(tmp_path, classes):
    source = {"type": "folder", "path": write(tmp_path, {f"{name}/1.jpg": None for name in classes})}
    assert classes_and_labels(source) == (classes, [0, 1])


@pytest.mark.parametrize("keys", [{}, {"image": "jpg"}], ids=str)
def test_a_number_after_a_dot_starts_no_field(packed, keys):
    members = {f"{name}/{name}.{number}.jpg": None for name in ("cat", "dog") for number in (1, 2)}
    assert classes_and_labels(packed(members, **keys)) == (["cat", "dog"], [0, 0, 1, 1])
    assert len(whole(packed(members | {"cat/cat.txt": "a note", "dog/rex.jpg": None}, **keys))) == 5


def test_numbered_views_of_one_sample_are_still_told_apart(packed):
    with pytest.raises(ConfigError, match=r"Set image to one of 0\.jpg, 1\.jpg"):
        whole(packed({"a.0.jpg": None, "a.1.jpg": None, "a.cls": "3"}))


@pytest.mark.parametrize("suffix", ["class", "CLS", "jpg.cls"])
def test_a_tars_labels_are_found_under_each_usual_suffix(packed, suffix):
    members = {"a.jpg": None, f"a.{suffix}": "3", "b.jpg": None, f"b.{suffix}": "1"}
    assert whole(packed(members)).labels.tolist() == [3, 1]


def test_a_member_that_comes_again_must_be_the_same(packed):
    first = [("a.jpg", None), ("a.cls", "3")]
    assert whole(packed(first * 2)).labels.tolist() == [3]
    with pytest.raises(ConfigError, match=r"two different files named a\.cls"):
        whole(packed([*first, ("a.jpg", None), ("a.cls", "4")]))
