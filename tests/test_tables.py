"""The `table` source."""

import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from prefetch import ConfigError, Loader
from tests.kit import cli, cli_json, config, epoch, fingerprint, said, saved, whole, write
from tests.packed import listed, parquet, with_images

CLEAN = "id,Kind,fold,weight\n007,cat,0,1.5\n010,dog,1,2\n123,cat,2,0.25\n"
KEYS = {"image": "id", "label": "kind", "extras": ["fold", "weight"]}


@pytest.fixture
def table(tmp_path):
    write(tmp_path, dict.fromkeys(["007.jpg", "010.png", "123.jpg"]))

    def source(content, name="a.csv", **keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return {"type": "table", "path": str(tmp_path / name), **keys}

    return source


@pytest.mark.slow
@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "paths.parquet", "parquet", "arrow", "feather"])
def test_a_table_gives_the_batches_of_the_folder(photos, tmp_path, form):
    rows, file = listed(photos["path"]), tmp_path / f"a.{form}"
    paths = pa.table({"image": [row[0] for row in rows], "label": [row[1] for row in rows]})
    if form in ("csv", "tsv"):
        with file.open("w", newline="") as text:
            csv.writer(text, "excel" if form == "csv" else "excel-tab").writerows(
                [paths.column_names, *(r[:2] for r in rows)]
            )
    elif form == "jsonl":
        file.write_text("\n".join(map(json.dumps, paths.to_pylist())))
    elif form.endswith("parquet"):
        pq.write_table(paths if "paths" in form else with_images(rows), file, row_group_size=5)
    else:
        feather.write_feather(with_images(rows), file, "lz4" if form == "feather" else "uncompressed", chunksize=5)
    source = {"type": "table", "path": str(file), "label": "label", "root": photos["path"]}
    stream = {"order": {"type": "shuffle"}, "transforms": [{"type": "random_resized_crop", "size": 32}]}
    assert fingerprint(epoch(config(source, **stream))) == fingerprint(epoch(config(photos, **stream)))


VARIANTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "capitals": CLEAN.replace("id,Kind", "ID,KIND"),
    "a title": f'"Labels, by id"\nExported today,,,\n\n{CLEAN}',
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a",
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n010", "\n\n,,,\n010") + ",,,\n\n",
    "quotes": "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "quotes after spaces": CLEAN.replace(",cat,0", ', "cat",0'),
    "a long cell": CLEAN.replace(",", ";").replace("\n", ";x\n").replace("2;x", f'2;"{"1 " * 99_999}\n"'),
    "zeros dropped": CLEAN.replace("007", "7").replace("010", "10"),
    "joined": CLEAN.replace("\n010", "\nid,Kind,fold,weight\n010"),
    "an index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(table, name):
    batch = whole(table(VARIANTS[name], **KEYS))
    assert batch.names == ["007.jpg", "010.png", "123.jpg"] and batch.labels.tolist() == [0, 1, 0]
    assert batch.extras["fold"].tolist() == [0, 1, 2] and batch.extras["weight"].tolist() == [1.5, 2, 0.25]


@pytest.mark.parametrize("cells", [["007", "010"], ["+", "-"], ["10.100.200.1", "1.200.3"], ["1", "many"]])
def test_extras_that_only_resemble_numbers_stay_text(table, cells):
    assert whole(table("id,a\n007,{}\n010,{}\n".format(*cells), image="id", extras=["a"])).extras["a"] == cells


def test_a_label_column_that_is_empty_is_said(table):
    assert len(said(config(table("id,k\n007,\n010,\n", image="id", label="k")), "empty cells in k.*row 2")) == 2


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN, {"image": "ident"}, "no header with the column 'ident'.*Kind"),
        (CLEAN.replace("dog", "dog,big"), KEYS, "row 3 has 5 cells, and the header 4"),
        (CLEAN.replace("dog", "").replace("\n007", "\n\n007"), KEYS, "row 4 has no label"),
        (CLEAN.replace("010", ""), KEYS, "row 3 has no id"),
        (CLEAN.encode("utf-16"), KEYS, "not UTF-8"),
        ("id,id\n007,1\n", {"image": "id"}, "2 columns named"),
        ('id,a\n007,"1,234"\n', {"image": "id", "label": ["a"]}, "row 2: a is '1,234'"),
        (CLEAN.replace("0.25", '"1,250.25"'), KEYS, "row 4: weight is '1,250.25'"),
        (CLEAN.replace("0.25", '"1.250,25"'), KEYS, "row 4: weight is '1.250,25'"),
        (CLEAN.replace("0.25", "1\u00a0250"), KEYS, "row 4: weight is"),
        (CLEAN, {"image": "kind"}, "no image for any id, such as 'cat'"),
        (CLEAN, {"image": "id", "where": {"fold": 7}}, "no samples.*where leaves out: 3"),
        ("id\n", {"image": "id"}, "no samples"),
        ('id,note\n007,"a\n010,b\n', {"image": "id"}, "row 2 has a cell that starts with a quote"),
        (
            'id,b\n007,"[[1,2,3,4,5,6,7,8]]"\n',
            {"image": "id", "boxes": {"columns": "b", "format": "xyxy"}},
            "needs four",
        ),
        ("id,a\n007,1_12\n", {"image": "id", "where": {"a": 112}}, "no samples"),
        ("", {"image": "id"}, "no header"),
        ("id,b\n007,1 2 3\n", {"image": "id", "boxes": {"columns": "b", "format": "xyxy"}}, "row 2: b needs four"),
        ("id,b\n007,.1 .2 .3 .4\n", {"image": "id", "boxes": {"columns": "b", "format": "xywh"}}, "boxes.relative"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(table, content, keys, message):
    with pytest.raises(ConfigError, match=message):
        whole(table(content, **keys))


def test_json_lines_as_python_writes_them(table):
    rows = [{"id": "007", "day": "2024-01-31", "a": math.nan, "note": 1}, {"id": "010", "day": "", "a": 2, "note": "b"}]
    batch = whole(table("\r\n\n".join(map(json.dumps, rows)), "a.jsonl", image="id", extras=["day", "a"]))
    assert batch.extras["day"] == ["2024-01-31", ""]
    np.testing.assert_equal(batch.extras["a"], [np.nan, 2])


@pytest.mark.parametrize("line", ['{"id": "010",}', '[{"id": "010"}]', "# a comment", "[" * 100_000], ids=range(4))
def test_a_line_that_is_no_json_object_is_named(table, line):
    with pytest.raises(ConfigError, match=r"line 3 is .* one whole object"):
        whole(table(f'{{"id": "007"}}\n\n{line}', "a.jsonl", image="id"))


def test_a_json_column_of_numbers_and_texts_is_named(table):
    with pytest.raises(ConfigError, match="values of 'a' are not of one type"):
        whole(table('{"id": "007", "a": 1}\n{"id": "010", "a": "N/A"}', "a.jsonl", image="id", extras=["a"]))


def test_a_file_that_is_no_parquet_is_refused(table):
    with pytest.raises(ConfigError, match=r"a\.parquet cannot be read as a table"):
        whole(table("text", "a.parquet"))


def test_an_id_that_fits_two_files_is_refused(table, tmp_path):
    write(tmp_path, {"007.png": None})
    with pytest.raises(ConfigError, match="several images for the id '007'"):
        whole(table(CLEAN, **KEYS))


def test_an_id_without_an_image_is_said(table):
    settings = config(table(CLEAN + "999,cat,0,1\n", **KEYS), 4, on_error="substitute", tail="drop")
    with pytest.warns(Warning) as caught:
        assert epoch(settings)[0].substituted.tolist() == [False] * 3 + [True]
    assert "ids without an image" in str(caught[0].message)
    assert len(said(config(table(CLEAN + "007,cat,0,1\n", **KEYS)), "again, used: 1 .*row 5")) == 4


def test_where_compares_values_and_not_their_spelling(table):
    text = "id,fold,split,ok\n007,0.0,Train,TRUE\n010,1,train,true\n123,2,test,FALSE\n"
    for where in ({"fold": [0, 1]}, {"split": "train"}, {"ok": True}, {"fold": ["1", 0, 2], "ok": [1]}):
        assert whole(table(text, image="id", where=where)).names == ["007.jpg", "010.png"]


@pytest.mark.parametrize(
    ("text", "boxes"),
    [
        ("id,a,b,c,d,k\n007,10,20,40,60,x\n010,,,,,\n007,1,2,3,4,y\n", {"columns": list("abcd"), "format": "xyxy"}),
        ('id,b,k\n007,"[10.0, 20, 30, 40]",x\n010,,\n007,1 2 2 2,y\n', {"columns": "b", "format": "xywh"}),
        ('id,b,k\n007,"[[10,20,30,40]]",x\n010,[],\n007,"[1,2,2,2]",y\n', {"columns": "b", "format": "xywh"}),
        (
            '{"id": "007", "o": [{"b": [0.25, 0.5, 0.3, 0.5]}, {"b": [0.02, 0.0375, 0.02, 0.025]}], "k": ["x", "y"]}\n'
            '{"id": "010", "o": [], "k": []}',
            {"columns": "o.b", "format": "cxcywh", "relative": True},
        ),
    ],
)
def test_boxes_in_each_form(table, text, boxes):
    batch = whole(table(text, "a.jsonl" if text[0] == "{" else "a.csv", image="id", label="k", boxes=boxes))
    np.testing.assert_allclose(batch.targets[0]["boxes"], [[10, 20, 40, 60], [1, 2, 3, 4]], atol=1e-4)
    assert batch.targets[0]["labels"].tolist() == [0, 1] and batch.targets[1]["boxes"].shape == (0, 4)


def test_the_trees_have_a_row_a_box(data):
    boxes = {"columns": ["xmin", "ymin", "xmax", "ymax"], "format": "xyxy"}
    source = {"type": "table", "path": str(data / "tables/trees"), "image": "image_path", "label": "label"}
    loader = Loader(config(source | {"boxes": boxes}))
    (batch,) = loader
    for file, target in zip(sorted(data.glob("tables/trees/*.csv")), batch.targets, strict=True):
        rows = list(csv.DictReader(file.read_text().splitlines()))
        assert target["boxes"].tolist() == [[float(row[key]) for key in boxes["columns"]] for row in rows]
        assert [loader.classes[label] for label in target["labels"]] == [row["label"] for row in rows]


def test_the_eggs_have_a_column_a_class_whose_rows_mix(data, tmp_path):
    header, *rows = csv.reader((data / "tables/eggs/_classes.csv").read_text().splitlines(), skipinitialspace=True)
    source = {"type": "table", "path": str(data / "tables/eggs/_classes.csv"), "image": "filename", "label": header[1:]}
    steps = [{"type": "resize", "size": 16}, lambda image: image, {"type": "mixup"}]
    batch, expected = whole(source, transforms=steps), np.array([row[1:] for row in rows], np.float32)
    assert batch.labels.dtype == np.float32 and np.array_equal(batch.labels, expected)
    pairs = expected[: len(rows) // 2 * 2].reshape(-1, 2, 4).sum(axis=1).repeat(2, axis=0)
    assert np.array_equal(batch.soft_labels[: len(pairs)] > 0, pairs > 0)
    file = saved(config(source, transforms=steps[:1]), tmp_path)
    assert cli_json("check", file)["train"]["classes"] == dict(zip(header[1:], expected.sum(axis=0), strict=True))
    assert cli("preview", file, "--out", tmp_path / "p.png").code == 0


def test_a_folder_that_holds_several_splits_is_refused_and_a_glob_chooses(photos, tmp_path):
    rows = listed(photos["path"])
    for name, own in {"train-0": rows[:5], "train-1": rows[5:9], "test-0": rows[9:]}.items():
        source = parquet(tmp_path / f"data/{name}.parquet", own, 3)
    with pytest.raises(ConfigError, match="several splits"):
        whole(source | {"path": str(tmp_path)})
    for pattern in ("*/train-*", "**/train-?.parquet", "data/train-{0,1}.parquet"):
        assert whole(source | {"path": str(tmp_path / pattern)}).names == [row[0] for row in rows[:9]]


@pytest.mark.parametrize(
    ("other", "message"),
    [("train/data-00000-of-00001", r"two saves.*\*of-00001\*"), ("dev/data-00000-of-00002", "several splits")],
)
def test_files_of_an_earlier_save_or_of_a_split_with_any_name_are_refused(photos, tmp_path, other, message):
    for name in ("train/data-00000-of-00002", "train/data-00001-of-00002", other):
        source = parquet(tmp_path / f"set/{name}.parquet", listed(photos["path"])[:2], 3)
    with pytest.raises(ConfigError, match=message):
        whole(source | {"path": str(tmp_path / "set")})
    assert len(whole(source | {"path": str(tmp_path / "set/train/*of-00002*")})) == 4


def test_each_of_several_tables_has_paths_from_its_own_folder(tmp_path):
    write(tmp_path, {f"{day}/a.csv": "image\n./0.jpg" for day in "xy"} | dict.fromkeys(["0.jpg", "x/0.jpg", "y/0.jpg"]))
    assert whole({"type": "table", "path": str(tmp_path / "*/a.csv")}).names == ["x/0.jpg", "y/0.jpg"]


def test_the_absence_of_pyarrow_names_the_extra(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r"prefetchd\[tables\]"):
        whole(table(CLEAN, **KEYS))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["save_to_disk", "to_parquet", "embedded"])
def test_what_hugging_faces_datasets_writes(photos, tmp_path, form):
    datasets, rows = pytest.importorskip("datasets"), listed(photos["path"])
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=["z", "y"])),
    }
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["c", "a", "b"]), "objects": objects}
    columns = {
        "image": [data if form == "embedded" else str(Path(photos["path"], name)) for name, _, data in rows],
        "label": [label for _, label, _ in rows],
        "objects": [
            {"bbox": [[n, k, 3, 4] for k in range(n % 3)], "category": [1] * (n % 3)} for n in range(len(rows))
        ],
    }
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    if form == "save_to_disk":
        dataset.save_to_disk(tmp_path / "set", num_shards=2)
    else:
        dataset.to_parquet(tmp_path / "set/a.parquet", batch_size=6)
    source = {"type": "table", "path": str(tmp_path / "set"), "label": "label"}
    loader = Loader(config(source, 100))
    (batch,) = loader
    assert loader.classes == ["c", "a", "b"] and batch.labels.tolist() == list(dataset["label"])
    assert np.array_equal(batch.images, whole(photos).images)
    loader = Loader(
        config(source | {"label": "objects.category", "boxes": {"columns": "objects.bbox", "format": "xywh"}})
    )
    target = next(iter(loader)).targets[2]
    assert (
        loader.classes == ["z", "y"]
        and target["boxes"].tolist() == [[2, 0, 5, 4], [2, 1, 5, 5]]
        and target["labels"].tolist() == [1, 1]
    )
