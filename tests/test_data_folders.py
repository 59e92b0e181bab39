"""Folders and zips as people have them. Each image is one flat grey, which says which file it was."""

import json
import re
import shutil
import unicodedata
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import train_dcgan
from gan_common import UserError
from gan_common.data import DataSettings, load_images
from gan_common.data.sources import trees
from gan_common.data.sources.folders import list_tree
from gan_common.data.sources.listing import Selection
from gan_common.data.sources.trees import Tree
from support import QUIET, TINY, metrics, train, write_images


def read(source, **settings):
    data = load_images(source, 4, DataSettings(**settings))
    labels = (
        [None] * len(data)
        if data.labels is None
        else [data.classes[each] if each >= 0 else None for each in data.labels]
    )
    return list(zip(data.images[:, 0, 0, 0].tolist(), labels, strict=True))


def folder(names, root="data"):
    return write_images(root, {f"{name}.png": grey for grey, name in enumerate(names.split())})


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("img2 img10 test val_01", {0: None, 1: None, 2: None, 3: None}),
        ("images/a images/b", {0: None, 1: None}),
        ("1/a 2/a 10/a", {0: "1", 1: "2", 2: "10"}),
        ("beaker/a test_tube/a", {0: "beaker", 1: "test_tube"}),
        ("bus/a train/a", {0: "bus", 1: "train"}),
        ("cat/a cat/more/b cover dog/a", {0: "cat", 1: "cat", 2: None, 3: "dog"}),
        ("cover pets/cat/a pets/dog/a", {0: None, 1: "cat", 2: "dog"}),
        ("animals/cat/a animals/dog/a plants/fern/a", {0: "animals", 1: "animals", 2: "plants"}),
        ("cat/a cat/x/a cat/y/a dog/u/a dog/v/a", {0: "cat", 1: "cat", 2: "cat", 3: "dog", 4: "dog"}),
        ("bus/a car/a train/a unlabeled/a", {0: "bus", 1: "car", 2: "train", 3: "unlabeled"}),
        ("train/cat/a train/dog/a test/cat/a figures/a", {0: "cat", 1: "dog"}),
        ("train/bus/a train/test/a train/train/a val/bus/a", {0: "bus", 1: "test", 2: "train"}),
        ("cat/2023/a dog/2024/a", {0: "cat", 1: "dog"}),
        ("train/forest/a train/sea/a unlabeled/a", {0: "forest", 1: "sea"}),
        ("seg_train/forest/a seg_train/sea/a seg_test/sea/a", {0: "forest", 1: "sea"}),
        ("blood_test/a bullet_train/a", {0: "blood_test", 1: "bullet_train"}),
        ("cat/images/a dog/images/a", {0: "cat", 1: "dog"}),
        *[
            (f"{name}/cat/a {name}/dog/a {name.replace('train', 'test')}/cat/a", {0: "cat", 1: "dog"})
            for name in ("train_dataset", "train_dir", "train_img", "train-jpg", "train_v2", "split=train")
        ],
        ("DIV2K_train_HR/a DIV2K_valid_HR/a", {0: None}),
        ("PetsTrain/a PetsTest/a", {0: None}),
        ("train_v2/a test/a", {0: None}),
        ("train/a train_masks/a test/a test_masks/a", {0: None}),
        ("trainA/a trainB/a testA/a testB/a", {0: "A", 1: "B"}),
        ("bus/a test_tube/a train/a train_station/a", {0: "bus", 1: "test_tube", 2: "train", 3: "train_station"}),
        ("beach/a train_station/a unlabeled/a", {0: "beach", 1: "train_station", 2: "unlabeled"}),
        ("00000/a 00001/a", {0: "00000", 1: "00001"}),
        ("test/a train/a train/b", {1: None, 2: None}),
        ("set/Train/bus/a set/Train/train/a set/val/bus/a", {0: "bus", 1: "train"}),
        ("cover train/cat/a train/dog/a test/cat/a", {1: "cat", 2: "dog"}),
        ("cat/test/a cat/train/a dog/train/a", {1: "cat", 2: "dog"}),
        ("cat/a dog/a cat/._a __MACOSX/cat/a .thumbnails/a dog/.ipynb_checkpoints/a", {0: "cat", 1: "dog"}),
    ],
)
def test_structures(names, expected, zipped):
    source = folder(names)
    assert read(shutil.make_archive("data", "zip", ".", source) if zipped else source) == list(expected.items())


def test_classes_sort_naturally_and_unlabelled_data_has_none():
    assert load_images(folder("10/a 2/a B/a a/a"), 4).classes == ["2", "10", "a", "B"]
    flat = load_images(folder("a b", "flat"), 4)
    assert (flat.labels, flat.classes, flat.images.shape, flat.images.dtype) == (None, None, (2, 1, 4, 4), "uint8")


def test_splits_are_said_and_can_be_chosen(capsys):
    folder("train/a test/a val/a")
    assert read("data") == [(0, None)]
    assert "using the split train, not test, val" in capsys.readouterr().out
    assert read("data", split="test") == [(1, None)]
    with pytest.raises(UserError, match="no split called 'dev'. Choose one with --split: test, train, val"):
        read("data", split="dev")
    shutil.rmtree("data/train")
    with pytest.raises(UserError, match="no one training split"):
        read("data")


def test_a_split_in_parts_is_said_and_one_part_can_be_chosen(capsys):
    folder("trainA/a trainB/a testA/a testB/a")
    read("data")
    assert "using trainA, trainB, not testA, testB" in capsys.readouterr().out
    assert (read("data", split="trainB"), read("data", split="test")) == ([(1, None)], [(2, "A"), (3, "B")])
    assert load_images("data", 4, prefer_test=True).names == ["testA/a.png", "testB/a.png"]


@pytest.mark.parametrize(("train", "others"), [("train_pics", ["test_photos"]), ("train", ["bus", "test"])])
def test_folders_that_may_be_splits_or_classes_are_refused_with_both_readings(train, others):
    folder(" ".join(f"{name}/a" for name in [*others, train]))
    with pytest.raises(UserError, match=f"(?s)may be splits or classes.*--split {train} .*--split all "):
        read("data")
    assert read("data", split=train) == [(len(others), None)]
    assert read("data", split="all") == list(enumerate([*others, train]))


@pytest.mark.parametrize(
    ("names", "outer", "inner"),
    [("a/cat/1 a/dog/1 b/fern/1", "a a b", "cat dog fern"), ("a/x/1 a/y/1 b/x/1", "a a b", "a/x a/y b/x")],
)
def test_a_script_that_needs_labels_must_choose_between_nested_folders(names, outer, inner):
    folder(names)
    with pytest.raises(UserError, match=r"may be a, b \(--class-depth 1\), or else .* \(--class-depth 2\)"):
        load_images("data", 4, min_classes=2)
    for depth, labels in [(1, outer), (2, inner)]:
        assert len(load_images("data", 4, DataSettings(class_depth=depth), min_classes=2)) == 3
        assert read("data", class_depth=depth) == list(enumerate(labels.split()))


NAMES = st.sampled_from(["cat", "dog", "train", "test", "val", "unlabeled", "images", "trainA", "00000"])
STRAYS = [
    "cover.png",
    "0.jpg",
    "all.png",
    "notes.csv",
    "notes.jsonl",
    "list.txt",
    "README.md",
    "copy.csv",
    ".hidden.png",
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(NAMES, max_size=3), min_size=1, max_size=6),
    st.sampled_from([None, "labels.csv", "metadata.csv", "all.csv"]),
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3), st.sampled_from(STRAYS)), min_size=1, max_size=8),
)
def test_a_stray_file_never_changes_the_split_or_the_labels_of_other_images(folders, table, strays):
    images = ["/".join([*parts, f"{number}.png"]) for number, parts in enumerate(folders)]
    files = dict.fromkeys(images, "")
    if table:
        files[table] = "file_name,label\n" + "".join(f"{number}.png,{number % 2}\n" for number in range(len(images)))

    def reading():
        tree = Tree(dict.fromkeys(files, (1,)), lambda name: files[name].encode(), Image.open)
        try:
            return [(item.name, item.label) for item in list_tree(tree, Selection()).items if item.name in images]
        except UserError:
            return None

    before, names = reading(), [f"{number}.png" for number in range(len(images))]
    contents = {
        "notes.csv": "file_name,photographer\n" + "".join(f"{name},me\n" for name in names),
        "notes.jsonl": "\n".join(json.dumps({"file_name": name, "camera": n % 2}) for n, name in enumerate(names)),
        "list.txt": "".join(f"{name} 7\n" for name in names),
        "copy.csv": files.get(table, ""),
    }
    for number, depth, name in strays:
        place = [] if name == "copy.csv" else folders[number % len(folders)][:depth]
        files["/".join([*place, name])] = contents.get(name, "")
        assert reading() == before


def test_accents_spaces_brackets_and_links():
    write_images("photos [2024]", {"café crème/a b.png": 1})
    write_images("photos 2", {"sibling.png": 9})
    write_images("elsewhere", {"thé/a.png": 2, "b.png": 3})
    Path("photos [2024]/linked").symlink_to(Path("elsewhere/thé").resolve())
    Path("photos [2024]/café crème/z.png").symlink_to(Path("elsewhere/b.png").resolve())
    Path("photos [2024]/café crème/loop").symlink_to("..")
    assert read("photos [2024]") == [(1, "café crème"), (3, "café crème"), (2, "linked")]


def test_one_summary_says_what_is_there_and_what_was_left_out(capsys):
    source = write_images("data", {f"{'cat' if n < 20 else 'dog'}/{n}.jpg": n for n in range(30)})
    (source / "cat/3.jpg").write_bytes((source / "cat/3.jpg").read_bytes()[:-6])
    (source / "dog/empty.png").touch()
    (source / "dog/gone.png").symlink_to("nowhere")
    for name in ("train.txt", "dog/20.xmp", ".DS_Store"):
        (source / name).write_text("text")
    before = sorted(source.rglob("*"))
    for _ in ("cold", "warm"):
        assert len(load_images(source, 4)) == 29
        summary = capsys.readouterr().out
        for part in (
            "29 grey",
            "cat (19), dog (10)",
            "unusable: cat/3.jpg (",
            "dog/empty.png (not an image)",
        ):
            assert part in summary
        assert "dog/gone.png (No such file" in summary and "1 x .xmp, 1 x .txt" in summary and ".DS_Store" in summary
    assert sorted(source.rglob("*")) == before
    with pytest.raises(
        UserError, match=r"(?s)More than 5% of the 32 images can't be read: cat/3.jpg.*--max-unreadable"
    ):
        read(source, max_unreadable=0.05)


CSV = "file_name,label\na.png,café\nsub/b.png,dog\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", CSV.encode()),
        ("Metadata.CSV", CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig")),
        ("metadata.csv", CSV.encode("latin-1")),
        ("metadata.csv", f"Image\n{CSV}".encode()),
        ("metadata.csv", f"Image, label list\n{CSV.replace(',', ';')}".encode()),
        ("metadata.csv", CSV.replace(",", "\t").encode("utf-16")),
        ("metadata.csv", unicodedata.normalize("NFD", CSV).encode()),
        ("metadata.csv", 'My pets, 2024\n\n"File Name"; LABEL \n;\nsub\\b.png; dog\n\n./A.PNG;"café"\n'.encode()),
        (
            "metadata.csv",
            'file_name,text,label\na.png,"one, two\nthree",café\nsub/b.png,x,dog\ngone.png,x,cow\n'.encode(),
        ),
        (
            "metadata.jsonl",
            '{"file_name": "a.png", "label": "café"}\r\n\r\n{"label": "dog", "file_name": "sub/b.png"}'.encode(
                "utf-8-sig"
            ),
        ),
    ],
)
def test_metadata_as_people_save_it(name, content):
    (folder("a sub/b") / name).write_bytes(content)
    assert read("data") == [(0, "café"), (1, "dog")]


def test_each_split_may_have_its_own_table_and_labels_stay_text():
    folder("train/a train/b train/c test/a")
    Path("data/train/metadata.csv").write_text("file_name,label\na.png,007\nb.png,NA\nc.png,\n")
    Path("data/test/metadata.csv").write_text("file_name,label\na.png,other\n")
    assert read("data") == [(0, "007"), (1, "NA"), (2, None)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "metadata.csv",
            "file_name,license\ntrain/cat/a.png,by\ntrain/cat/b.png,cc0\ntrain/dog/a.png,by\ntrain/dog/b.png,cc0",
        ),
        ("metadata.csv", "file_name,label\ntrain/cat/a.png,a cat\ntrain/cat/a.png,photo of a cat"),
        ("metadata.jsonl", '{"file_name": "train/cat/a.png", "labels": [1, 2]}'),
        ("test/metadata.csv", "file_name,label\na.png,cow"),
        ("README.md", "---\nconfigs:\n- config_name: default\n---"),
    ],
)
def test_a_file_with_no_usable_labels_leaves_the_class_folders_in_charge(name, content):
    (folder("train/cat/a train/cat/b train/dog/a train/dog/b test/a") / name).write_text(content)
    assert read("data") == [(0, "cat"), (1, "cat"), (2, "dog"), (3, "dog")]


def test_splits_in_a_table_beside_class_folders_are_never_passed_over():
    (folder("x/a x/b y/c") / "sets.csv").write_text("file,split\na.png,train\nb.png,test\nc.png,train")
    with pytest.raises(UserError, match="(?s)--label-file sets.csv.*--label-file none"):
        read("data")
    assert (read("data", label_file="sets.csv"), len(read("data", label_file="none"))) == ([(0, "x"), (2, "y")], 3)


def test_metadata_without_labels_does_not_hide_a_table_of_them():
    (folder("a b") / "labels.csv").write_text("id,breed\na,pug\nb,collie")
    Path("data/metadata.csv").write_text("file_name,camera\na.png,old\nb.png,new")
    assert read("data") == [(0, "pug"), (1, "collie")]


def test_a_split_column_whose_other_names_are_unusual():
    (folder("a b") / "metadata.csv").write_text("file_name,split\na.png,train\nb.png,holdout")
    assert (read("data"), read("data", split="all")) == ([(0, None)], [(0, None), (1, None)])


def test_a_split_column_and_absolute_paths():
    root = folder("a b c").resolve()
    (root / "metadata.csv").write_text(f"file_name,label,split\n{root}/a.png,x,train\nb.png,y,test\nc.png,y,train")
    assert (read("data"), read("data", split="test")) == ([(0, "x"), (2, "y")], [(1, "y")])


@pytest.mark.parametrize("name", ["metadata.jsonl", "notes.jsonl"])
def test_a_column_of_another_name_is_offered_and_not_guessed(name, capsys):
    rows = [{"file_name": f"{name}.png", "caption": name, "size": n % 2} for n, name in enumerate("abcd")]
    (folder("a b c d") / name).write_text("\n".join(map(json.dumps, rows)))
    assert load_images("data", 4).labels is None
    assert re.search("--label-column.*caption, size", capsys.readouterr().out)
    assert [label for _, label in read("data", label_column="Size")] == ["0", "1", "0", "1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "photo,label\na.png,cat", "no rows under a file_name column"),
        ("metadata.csv", "file_name,label\nx/a,cat", "metadata.csv names no images: no one file fits x/a"),
        ("metadata.csv", "file_name,label\na.png,cat\na.png,dog", "both 'cat' and 'dog'"),
        ("metadata.csv", "file_name,label\na.png,cat", r"1 image\(s\) in data have no label: b.png"),
        ("metadata.jsonl", '{"file_name": "a.png"}\n{oops', "Line 2 of metadata.jsonl"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": [1, 2]}', "one name or number"),
        ("metadata.csv", "file_name,text,label\na.png,a cat, sitting,cat", "Line 2 of metadata.csv has more cells"),
        ("metadata.csv", 'file_name,label\na.png,"cat\nb.png,dog', "Line 2 .*never closed"),
        ("notes.txt", "", "has no labels"),
    ],
)
def test_labels_that_cannot_be_used(name, content, message):
    (folder("a b") / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_images("data", 4, DataSettings(label_column="label" if content else None), min_classes=1)


@pytest.mark.parametrize("name", ["dta", "data/cta", "./data/x", "/no/such", "owner/set.zip", ""])
def test_a_mistyped_path_is_a_missing_path(name):
    folder("cat/a")
    with pytest.raises(UserError, match="There is no file or folder") as error:
        load_images(name, 4)
    assert "If you meant a Hub dataset" not in str(error.value)
    assert ("Did you mean" in str(error.value)) == (name in ("dta", "data/cta"))


def test_sources_with_nothing_to_load():
    Path("empty").mkdir()
    Path("empty/photo.cr2").touch()
    Path("broken.zip").write_text("text")
    for source, message in [
        ("empty", r"(?s)no images in empty.*1 x .cr2"),
        ("broken.zip", "as a zip"),
        ("x" * 300, "Can't look at|There is no file"),
        ("empty/photo.cr2", "not a dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            load_images(source, 4)


def test_a_zip_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(trees, "_FREE_BYTES", 10**6)
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(2 * 10**6))
    with pytest.raises(UserError, match="100 times the zip's size"):
        load_images("data.zip", 4)


def test_a_dataset_smaller_than_a_batch_trains():
    train(train_dcgan, f"{TINY} {QUIET} --data {folder('a b c')} --output-dir run")
    assert [row["train/d_loss"] > 0 for row in metrics("run")] == [True] * 4


def test_a_run_is_never_written_into_its_data(monkeypatch):
    monkeypatch.chdir(folder("a b"))
    with pytest.raises(UserError, match="would be inside the data"):
        train(train_dcgan, f"{TINY} {QUIET} --data .")
    assert sorted(each.name for each in Path().iterdir()) == ["a.png", "b.png"]
