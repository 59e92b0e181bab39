"""Labels from tables of any name, from lists of images, and in any encoding or Unicode form."""

import json
import os
import shutil
import sys
import unicodedata
import zipfile
from pathlib import Path

import pytest

from gan_common import UserError
from gan_common.data import DataSettings, DomainSettings, load_domains, load_images, matching_name
from support import write_images
from test_data_folders import folder, read

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([["00000/a.png", 1], ["00000/b.png", 0], ["00001/c.png", 1]], ["1", "0", "1"]),
        (None, [None] * 3),
        ([["00000/a.png", [0.5]], ["00000/b.png", [0.1]], ["00001/c.png", [0.2]]], [None] * 3),
    ],
)
def test_stylegans_shards_are_not_classes(labels, expected, zipped):
    (folder("00000/a 00000/b 00001/c") / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert read(shutil.make_archive("data", "zip", "data") if zipped else "data") == list(enumerate(expected))


def test_another_programs_dataset_json_changes_nothing():
    (folder("00000/a 00001/b") / "dataset.json").write_text('{"labels": {"background": 0}}')
    assert read("data") == [(0, "00000"), (1, "00001")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "id,breed\n1,pug\n2,collie\n3,pug\n4,collie"),
        ("trainLabels.csv", ",ImageId,label\n0,1.png,pug\n1,2.png,collie\n2,3.png,pug\n3,4.png,collie"),
        (
            "tables/all.tsv",
            "id\tlabel\tset\n1\tpug\ttrain\n1\tcow\ttest\n2\tcollie\ttrain\n3\tpug\ttrain\n4\tcollie\ttrain",
        ),
        ("metadata.jsonl", "\n".join(json.dumps({"id": n, "label": ["collie", "pug"][n % 2]}) for n in range(1, 5))),
    ],
)
def test_a_table_of_ids_is_found_and_never_labels_another_splits_images(name, content):
    table = folder("train/1 train/2 train/3 train/4 test/1") / name
    table.parent.mkdir(exist_ok=True)
    table.write_text(content)
    Path("data/sample_submission.csv").write_text("id,label\n1,pug")
    assert read("data") == [(0, "pug"), (1, "collie"), (2, "pug"), (3, "collie")]
    assert read("data", split="test") == [(4, "cow" if "cow" in content else None)]
    assert [label for _, label in read("data", label_file="none")] == [None] * 4


def test_of_several_tables_one_is_named_and_says_which_images_to_read(capsys):
    folder("images/a images/b images/c")
    Path("data/train.csv").write_text("image_id,label\na,cat\nb,dog")
    Path("data/test.csv").write_text("image_id\nc")
    assert read("data") == [(0, "cat"), (1, "dog"), (2, None)]
    assert "not using test.csv" in capsys.readouterr().out
    Path("data/test.csv").write_text("image_id,label\nc,cat")
    with pytest.raises(UserError, match="(?s)--label-file test.csv.*--label-file train.csv.*--label-file none"):
        read("data")
    assert read("data", label_file="train.csv") == [(0, "cat"), (1, "dog")]
    assert "1 image(s) that the table does not list: images/c.png" in capsys.readouterr().out
    assert read("data/images", label_file="data/train.csv") == [(0, "cat"), (1, "dog")]
    Path("data/train.csv").write_text("image_id,label\na,cow\nc,ox")
    assert read("data/images", label_file="data/train.csv") == [(0, "cow"), (2, "ox")]


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("metadata.csv", "lesion_id,dx\nL1,bkl", "metadata.csv names no images"),
        ("metadata.csv", "file_name,label\nx.png,cow", "metadata.csv names no images"),
        ("labels.csv", "id,label\n1,cow\n2,ox", "not using labels.csv"),
        ("labels.csv", "id,label\n1,cow,ox", "labels.csv is not used. Line 2"),
    ],
)
def test_class_folders_stand_beside_a_table_that_nobody_asked_for(name, content, note, capsys):
    (folder("a/1 b/2") / name).write_text(content)
    assert read("data") == [(0, "a"), (1, "b")]
    assert note in capsys.readouterr().out


def test_images_that_a_table_of_splits_leaves_out_are_named(capsys):
    (folder("a b c d") / "metadata.csv").write_text("file_name,label,split\na.png,x,train\nb.png,y,test")
    assert read("data") == [(0, "x")]
    assert "2 image(s) that the table does not list: c.png, d.png" in capsys.readouterr().out


def test_labels_that_look_missing_or_alike_stay_text_and_are_pointed_out(capsys):
    (folder("a b c d") / "metadata.csv").write_text("file_name,label\na.png,1\nb.png,1.0\nc.png,NA\nd.png,#N/A")
    assert [label for _, label in read("data")] == ["1", "1.0", "NA", "#N/A"]
    summary = capsys.readouterr().out
    assert "look missing, but count as classes: #N/A, NA" in summary and "classes: '1' and '1.0'" in summary


@pytest.mark.parametrize("name", ["labels.csv", "GroundTruth.csv"])
def test_a_one_hot_table_gives_the_names_of_its_columns(name):
    table = folder("a b c") / name
    table.write_text('image,Red Fox,dog,UNK,age\na,1.0,0.0,0,1\nb,0.0,1.0,0,7\nc,"1,00",0,0,0')
    assert read("data") == [(0, "Red Fox"), (1, "dog"), (2, "Red Fox")]
    table.write_text("image,fox,dog\na,1,1\nb,0,1\nc,1,0")
    assert load_images("data", 4).classes is None
    assert read("data", label_column="dog") == [(0, "1"), (1, "1"), (2, "0")]


def test_class_folders_come_before_one_hot_columns_unless_the_table_is_named():
    (folder("cat/a dog/b") / "metadata.csv").write_text("file_name,day,night\ncat/a.png,1,\ndog/b.png,,1")
    assert read("data") == [(0, "cat"), (1, "dog")]
    assert read("data", label_file="metadata.csv") == [(0, "day"), (1, "night")]


@pytest.mark.parametrize(
    ("source", "label_file"), [("data", None), ("data", "list_attr.txt"), ("data/list_attr.txt", None)]
)
@pytest.mark.parametrize("start", ["2\n", "image_id "])
def test_celebas_list_has_a_column_for_each_attribute(source, label_file, start, capsys):
    (folder("1 2") / "list_attr.txt").write_text(f"{start}Bald Wavy_Hair \n1.png -1  1\n2.png -1 -1\n")
    assert read(source, label_file=label_file) == [(0, None), (1, None)]
    assert "Bald, Wavy_Hair" in capsys.readouterr().out
    assert read(source, label_file=label_file, label_column="Wavy_Hair") == [(0, "1"), (1, "-1")]


def test_a_long_cell():
    (folder("a") / "metadata.csv").write_text(f'file_name,vector\na.png,"{json.dumps([8191 / 3] * 8192)}"')
    embeddings = load_images("data", 4, embedding_column="vector").embeddings
    assert embeddings.shape == (1, 8192) and embeddings[0, -1] == pytest.approx(8191 / 3)


@pytest.mark.parametrize("name", ["data/list.txt", "data/lists/list.txt"])
@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("dog/b.png 1\ncat/a.png 0\n", ["1", "0"]),
        ("\ufeff# path label\r\ndog\\b.png\t007\r\n\r\n./cat/a.png,cat\r\n", ["007", "cat"]),
        ("dog/b.png\ncat/a.png", [None, None]),
        ("dog/b.png a dog asleep\ncat/a.png a cat", [None, None]),
    ],
)
def test_a_list_gives_its_images_in_its_order(name, content, labels):
    (folder("cat/a dog/b dog/unlisted") / "lists").mkdir()
    Path(name).write_bytes(content.encode())
    assert read(name) == list(zip([1, 0], labels, strict=True))


def test_a_lists_images_may_have_spaces_and_are_never_stale_or_silently_missing():
    write_images("data", {"alarm clock/a 1.png": 1, f"{DECOMPOSED}/b.png": 2})
    Path("data/list.txt").write_text(f"alarm clock/a 1.png 0\n{COMPOSED}/b.png 1\ngone.png 1", "utf-8")
    with pytest.raises(UserError, match=r"gone.png \(No such file"):
        read("data/list.txt")
    write_images("data", {"gone.png": 3})
    assert read("data/list.txt") == [(1, "0"), (2, "1"), (3, "1")]
    write_images("data", {"gone.png": 4})
    assert read("data/list.txt")[2] == (4, "1")
    shutil.move("data/list.txt", "list.txt")
    with pytest.raises(UserError, match="Pass the images' folder as the source, with --label-file list.txt"):
        read("list.txt")
    assert read("data", label_file="list.txt") == [(1, "0"), (2, "1"), (4, "1")]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("data/other.csv", {}, "is a table. Pass the images' folder as the source, with --label-file"),
        ("data/notes.txt", {}, "names no images"),
        ("data/notes.txt", {"split": "test"}, "nothing for --split to choose"),
        ("data", {"label_file": "gone.csv"}, "There is no file 'gone.csv'"),
        ("data", {"label_file": "other.csv"}, "other.csv names no images: no one file fits a"),
        ("data", {"label_column": "label"}, "no table describes the images"),
        ("data", {"encoding": "klingon"}, "There is no --encoding 'klingon'"),
        ("data", {"label_file": "other.csv", "encoding": "ascii"}, "Can't read other.csv.*--encoding"),
        ("mnist-sample", {"label_file": "data/other.csv"}, "nothing for --label-file to choose"),
    ],
)
def test_mistakes(source, settings, message):
    folder("x/a y/a")
    Path("data/other.csv").write_text("id,label\na,café", "utf-8")
    Path("data/notes.txt").write_text("Some notes.")
    with pytest.raises(UserError, match=message):
        read(source, **settings)


def test_a_mistyped_column_is_answered_with_those_that_there_are():
    folder("a b")
    Path("data/faces.csv").write_text("file,smiling,bald\na.png,1,0\nb.png,0,1")
    with pytest.raises(UserError, match="(?s)no table with the column 'smile'.*faces.csv has: bald, smiling"):
        read("data", label_column="Smile")
    with pytest.raises(UserError, match="faces.csv names no images: it has no rows under a photo column"):
        read("data", image_column="photo")


def test_an_encoding_is_named_and_not_guessed(capsys):
    (folder("a b") / "metadata.csv").write_bytes("file_name,label\na.png,кошка\nb.png,пёс".encode("cp1251"))
    assert read("data") == [(0, "êîøêà"), (1, "пёс".encode("cp1251").decode("cp1252"))]
    summary = capsys.readouterr().out
    assert "not UTF-8" in summary and "cp1252" in summary and "--encoding" in summary
    assert read("data", encoding="cp1251") == [(0, "кошка"), (1, "пёс")]
    assert "not UTF-8" not in capsys.readouterr().out


def test_the_encoding_also_reads_the_names_in_an_old_zip():
    image = (folder("a") / "a.png").read_bytes()
    with zipfile.ZipFile("data.zip", "w") as archive:
        for name in ("XXXXX", "dog"):
            archive.writestr(f"{name}/a.png", image)
    Path("data.zip").write_bytes(Path("data.zip").read_bytes().replace(b"XXXXX", "кошка".encode("cp866")))
    assert load_images("data.zip", 4, DataSettings(encoding="cp866")).classes == ["dog", "кошка"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8(capsys):
    name = os.fsdecode(b"caf\xe9")
    folder(f"{name}_train/{name}/a {name}_train/dog/a {name}_test/dog/a")
    assert read("data") == [(0, name), (1, "dog")]
    assert r"using the split caf\xe9_train" in capsys.readouterr().out
    assert matching_name(name) == r"caf\xe9" != matching_name(os.fsdecode(b"caf\xe8"))
    assert read("data", encoding="latin-1") == [(0, COMPOSED), (1, "dog")]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS would merge the folders itself")
def test_two_forms_of_a_name_are_one_class():
    assert read(folder(f"{DECOMPOSED}/a {COMPOSED}/a dog/a")) == [(0, DECOMPOSED), (1, DECOMPOSED), (2, "dog")]


def test_domains_match_classes_across_unicode_forms():
    folder(f"{DECOMPOSED}/a dog/a", "mac")
    folder(f"{COMPOSED}/a dog/a", "linux")
    write_images("target", {f"{COMPOSED}/a.png": 100, "dog/a.png": 200})
    write_images("one_class", {f"{COMPOSED}/a.png": 100})
    domains = load_domains(DomainSettings(source=("mac", "linux"), target="target"), 8, 2)
    assert domains.classes == [DECOMPOSED, "dog"]
    assert [part.labels.tolist() for part in (*domains.sources, domains.test)] == [[0, 1]] * 3
    assert load_domains(DomainSettings(source=("mac",), target="one_class"), 8, 2).test.labels.tolist() == [0]


def test_a_sources_label_file_does_not_label_the_target():
    folder("1 2", "source")
    folder("1 2 3", "target")
    Path("labels.csv").write_text("id,label\n1,cat\n2,dog")
    domains = load_domains(DomainSettings(source=("source",), target="target", label_file="labels.csv"), 8, 2)
    assert (domains.classes, len(domains.target.rows), domains.test) == (["cat", "dog"], 3, None)
