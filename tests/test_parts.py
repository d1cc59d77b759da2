"""`part` and `part_by`: a sample stays in its part, and parts share nothing."""

import shutil
import unicodedata

import numpy as np
import pytest

from prefetch import ConfigError, Loader, Sample, Source
from tests.kit import config, noise, npz, picture, whole

TRAIN, VAL = {"part": [0, 0.8]}, {"part": [0.8, 1]}


def images(folder, names):
    picture(first := folder.parent / "first.png", 4, 4)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(first, folder / name)
    return {"type": "folder", "path": str(folder)}


def hundred(folder):
    return images(folder, [f"{'ab'[n % 2]}/{n:03}.png" for n in range(100)])


def file_names(source):
    return {name.rpartition("/")[2] for name in whole(source).names}


def streams(**sources):
    return {"runtime": {"workers": 0}, "reference": None} | {
        "streams": {name: {"source": source, "batch_size": 1000} for name, source in sources.items()}
    }


def mix(**sources):
    return {"type": "mix", "sources": sources}


@pytest.fixture
def patients(tmp_path):
    """A table of 30 patients with 4 images each."""
    pytest.importorskip("pyarrow")
    images(tmp_path / "scans", [f"{n}.png" for n in range(120)])
    rows = "".join(f"scans/{n}.png,{n % 2},{n % 3},{n // 4}\n" for n in range(120))
    (tmp_path / "scans.csv").write_text(f"image,sex,grade,patient\n{rows}")
    return {"type": "table", "path": str(tmp_path / "scans.csv"), "extras": ["patient"]}


def test_no_sample_changes_its_part_when_others_come_or_go(tmp_path):
    source = hundred(tmp_path / "set")
    train, val = file_names(source | TRAIN), file_names(source | VAL)
    assert len(train | val) == 100 and not train & val and 12 <= len(val) <= 28
    assert sorted(val)[:2] == ["000.png", "011.png"]  # checkpoints rely on it
    images(tmp_path / "set", ["a/!new.png", "new/000.png"])
    (tmp_path / "set/b/001.png").unlink()
    assert file_names(source | VAL) - {"!new.png"} == val - {"001.png"}


def test_a_sample_keeps_its_part_in_another_place_class_format_or_spelling(tmp_path):
    before = images(tmp_path / "here", [f"{'ab'[n % 2]}/\u00e9{n}.png" for n in range(60)])
    after = images(tmp_path / "there", [f"{'xyz'[n % 3]}/e\u0301{n}.jpg" for n in range(60)])
    moved = {unicodedata.normalize("NFC", name).replace(".jpg", ".png") for name in file_names(after | VAL)}
    assert moved == file_names(before | VAL)


def test_roboflows_copies_of_a_photo_stay_together(tmp_path):
    source = images(tmp_path / "set", [f"photo{n // 3}_jpg.rf.{n * 7919:032x}.jpg" for n in range(90)])
    train, val = ({name.partition("_")[0] for name in file_names(source | part)} for part in (TRAIN, VAL))
    assert not train & val and len(train | val) == 30


def test_parts_do_not_depend_on_labels(patients):
    train, val = file_names(patients | TRAIN | {"label": "sex"}), file_names(patients | VAL | {"label": "grade"})
    assert not train & val and len(train | val) == 120


def test_a_column_keeps_its_groups_together_whatever_its_type(patients, tmp_path):
    source = patients | {"part_by": "patient"}
    train, val = (whole(source | part).extras["patient"] for part in (TRAIN, VAL))
    assert not set(train) & set(val) and len(train) + len(val) == 120
    with (tmp_path / "scans.csv").open("a") as table:
        table.write("first.png,0,0,P31\n")
    assert set(whole(source | VAL).extras["patient"]) - {"P31"} == set(map(str, val))
    with (tmp_path / "scans.csv").open("a") as table:
        table.write("last.png,0,0,\n")
    with pytest.raises(ConfigError, match=r"last\.png has no value"):
        whole(source | VAL)
    with pytest.raises(ConfigError, match="part_by is 'sex', which is not among the source's extras"):
        whole(patients | VAL | {"part_by": "sex"})


def test_subfolders_stay_together_across_classes(tmp_path):
    source = images(tmp_path / "set", [f"{'ab'[n % 2]}/person{n // 4}/{n}.png" for n in range(120)])
    train, val = (
        {name.split("/")[1] for name in whole(source | part | {"part_by": "folder"}).names} for part in (TRAIN, VAL)
    )
    assert not train & val and len(train | val) == 30
    with pytest.raises(ConfigError, match="no sample lies in a subfolder"):
        whole(images(tmp_path / "flat", ["a.png", "b.png"]) | TRAIN | {"part_by": "folder"})


def test_one_file_name_in_every_folder_is_refused_until_part_by_is_given(tmp_path):
    source = images(tmp_path / "set", [f"case{n}/image.png" for n in range(40)])
    for part in (TRAIN, VAL):
        with pytest.raises(ConfigError, match=r"only 1 different file names.*part_by"):
            whole(source | part)
    assert 2 <= len(whole(source | VAL | {"part_by": "folder"})) <= 16


def test_rows_of_an_array_keep_their_part_when_others_are_removed(tmp_path):
    pixels, numbers = noise(100, 5, 5, 3), np.arange(100)
    before = whole(npz(tmp_path, pixels, "all", labels=numbers) | VAL).labels
    after = whole(npz(tmp_path, pixels[7:], "fewer", labels=numbers[7:]) | VAL).labels
    assert after.tolist() == before[before >= 7].tolist()
    assert 10 <= len(whole(npz(tmp_path, 0 * pixels, "blank") | VAL)) <= 30


class Listed(Source):
    def __init__(self, files):
        self.paths = files

    def samples(self):
        return map(Sample, self.paths)


class Paired:
    """As torchvision's ImageFolder keeps its files."""

    def __init__(self, files):
        self.samples = [(file, 0) for file in files]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return Sample(self.samples[index][0])


@pytest.mark.parametrize("dataset", [Listed, Paired])
def test_a_dataset_of_the_users_has_the_parts_of_its_folder(tmp_path, dataset):
    folder = hundred(tmp_path / "set")
    files = list(map(str, (tmp_path / "set").glob("*/*")))
    assert file_names({"type": "python", "factory": dataset(files)} | VAL) == file_names(folder | VAL)


def test_parts_of_an_array_with_and_without_its_names_are_refused(tmp_path):
    source = npz(tmp_path, noise(100, 5, 5, 3), names=[f"image{number}" for number in range(100)])
    with pytest.raises(ConfigError, match="take different parts, which share"):
        Loader(streams(train=source | TRAIN, val=source | VAL | {"names": "names"}), "val")


def test_a_part_of_a_mix_is_that_part_of_each_source(tmp_path):
    first, second = hundred(tmp_path / "first"), images(tmp_path / "second", [f"a/x{n}.png" for n in range(50)])
    assert file_names(mix(b=second, a=first) | VAL) == file_names(first | VAL) | file_names(second | VAL)
    half = first | {"part": [0, 0.5]}
    train, val = (file_names(mix(a=half) | part) for part in (TRAIN, VAL))
    assert train | val == file_names(half) and not train & val and len(val) >= 4


def test_parts_that_overlap_by_accident_are_refused(patients):
    by_sex, by_grade = (patients | {"part_by": "class", "label": label} for label in ("sex", "grade"))
    for first, second in [
        (by_sex, by_grade),
        (by_sex, by_sex | {"where": {"grade": [0, 1]}}),
        (patients, patients | {"part_by": "patient"}),
    ]:
        for settings in (
            streams(other=patients, train=first | TRAIN, val=second | VAL),
            streams(train=mix(a=first | TRAIN), val=second | VAL),
            streams(val=mix(a=first | TRAIN, b=second | VAL)),
        ):
            with pytest.raises(ConfigError, match=r"take different parts, which share \d+ samples.*scans/.*part_by"):
                Loader(settings, "val")


def test_parts_that_are_meant_to_overlap_or_do_not_are_used(patients):
    source = patients | {"part_by": "class", "label": "sex"}
    settings = streams(train=source | TRAIN, seen=patients | {"part": [0, 0.3]}, val=source | VAL)
    with Loader(settings, "train") as loader:
        assert len(next(iter(loader))) == 96


@pytest.mark.parametrize("within", [lambda source: source, lambda source: mix(a=source)], ids=["alone", "in a mix"])
def test_a_checkpoint_from_before_part_by_names_the_step_and_then_resumes(photos, within):
    by_name, by_class = (
        config(within(photos | TRAIN | rule), order={"type": "shuffle"}) for rule in ({}, {"part_by": "class"})
    )
    with Loader(by_class) as loader:
        steps = loader.steps(3)
        next(steps)
        state, rest = loader.state_dict(), [batch.names for batch in steps]
    state["stream"] = {key: value for key, value in state["stream"].items() if not key.endswith("part_by")}
    with Loader(by_name) as loader:
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(ConfigError, match="add `part_by: class` to its source"):
            loader.load_state_dict(state)
    with Loader(by_class) as loader:
        loader.load_state_dict(state)
        assert [batch.names for batch in loader.steps(2)] == rest
