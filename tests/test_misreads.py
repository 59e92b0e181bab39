"""Ordinary inputs that a threshold or a guess could misread."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import train_cgan
import train_dcgan
import train_domain_adaptation
import train_segmentation_adaptation
from gan_common import UserError, say
from gan_common.data import (
    DataSettings,
    DomainSettings,
    SegmentationSettings,
    load_domains,
    load_images,
    load_segmentation,
)
from gan_common.data.held_out import Contents
from gan_common.trained import ScoreSettings, score
from support import DCGAN, QUIET, TINY, train, write_images

RNG = np.random.default_rng(0)


def smooth(size=(64, 64)):
    return Image.fromarray(RNG.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)


def disc(number):
    y, x = np.indices((32, 32)) - 13.3 - number % 5
    return np.hypot(y, x) < 4 + number % 8


@pytest.mark.parametrize("flags", [{}, {"image_size": 16}, {"image_size": (32, 32)}])
def test_a_folder_is_scored_on_the_whole_of_its_pictures(flags, quick_extractor):
    real = np.stack([smooth((96, 32)) for _ in range(12)])
    dark = real * (np.abs(np.arange(96) - 47.5) < 16)[:, None].astype(np.uint8)
    for name, images in {"real": real, "dark": dark}.items():
        write_images(name, {f"{number}.png": each for number, each in enumerate(images)})
    settings = ScoreSettings(data="real", fid_features="resnet18", **flags)
    assert score("dark", settings)["fd_resnet18"] > 1000
    assert score("real", settings)["fd_resnet18"] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("size", "offer"), [((96, 32), "32 96"), ((32, 96), "96 32")])
def test_a_run_says_how_much_it_crops_and_offers_the_whole(size, offer, capsys):
    write_images("wide", {f"{number}.png": smooth(size) for number in range(4)})
    train(train_dcgan, f"{TINY} {QUIET} --data wide --steps 1")
    said = capsys.readouterr().out
    assert "cuts away 67% of a picture" in said and f"--image-size {offer} --preset photos" in said


@pytest.mark.parametrize("versions", [5, 24])
def test_no_version_of_a_held_out_picture_trains(versions):
    for number in range(30):
        picture, folder = smooth(), Path("data", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for version in range(versions):
            picture.save(folder / f"{number}_{version}.jpg", quality=95 - version)
    domains = load_domains(DomainSettings(source=("data",)), 8, 8)
    trained, held_out = (
        {part.data.names[row].split("_")[0] for row in part.rows} for part in domains.sources + domains.held_out
    )
    assert held_out and not held_out & trained and len(trained) >= 15


@pytest.mark.parametrize("grain", [0, 3])
def test_blank_pictures_are_not_compared_with_each_other(grain, monkeypatch):
    from gan_common.data import held_out

    thumbnails = RNG.integers(0, 256, (2000, 3, 16, 16), dtype=np.uint8)
    thumbnails[::5] = 200 + RNG.integers(-grain, grain + 1, (400, 1, 16, 16))
    compared, are_small = [], held_out._are_small
    monkeypatch.setattr(held_out, "_are_small", lambda gaps, most: compared.append(len(gaps)) or are_small(gaps, most))
    contents = Contents.of(thumbnails)
    assert contents[np.arange(1000)].are_in(contents[np.arange(1000, 2000)]).sum() == (0 if grain else 200)
    assert sum(compared) < 100


def scenes(folder, numbers, prefix=""):
    for number in numbers:
        image = np.random.default_rng(number).integers(0, 256, (32, 32, 3), dtype=np.uint8)
        write_images(folder, {f"{prefix}{number}.png": image})
        write_images(f"{folder}_masks", {f"{prefix}{number}.png": disc(number).astype(np.uint8)})


@pytest.mark.parametrize(("tested", "trains", "adapts", "scored"), [(range(12), 12, 6, 0), (range(9, 15), 9, 3, 6)])
def test_segmentation_never_scores_an_image_that_trains_with_its_mask(tested, trains, adapts, scored):
    scenes("source", range(12))
    scenes("target", range(12, 18))
    scenes("test", tested, prefix="val_")
    names = {"source": "source", "target": "target", "target_test": "test", "target_test_masks": "test_masks"}
    data = load_segmentation(SegmentationSettings(**names, source_masks="source_masks", image_size=32))
    assert [len(each or ()) for each in (data.source, data.target, data.test)] == [trains, adapts, scored]
    assert np.array_equal(data.source_labels.images[:, 0], [disc(number) for number in range(trains)])


@pytest.mark.parametrize("ink", [255, (255, 0, 0)])
@pytest.mark.parametrize("method", [Image.Resampling.BOX, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
def test_masks_that_were_shrunk_smoothly_are_refused(method, ink):
    scenes("source", range(8))
    for number in range(8):
        large = np.roll(np.kron(disc(number), np.ones((2, 2))), (1, 1), (0, 1))
        mask = Image.fromarray(np.multiply.outer(large, ink).astype(np.uint8)).resize((32, 32), method)
        mask.save(f"source_masks/{number}.png")
    with pytest.raises(UserError, match="smoothed"):
        load_segmentation(SegmentationSettings(source="source", source_masks="source_masks", image_size=32))


def test_thin_classes_are_not_taken_for_smoothing():
    scenes("source", range(8))
    for number in range(8):
        mask = 2 * disc(number).astype(np.uint8)
        mask[(mask == 0) & (np.roll(mask, 1, 0) > 0)] = 1  # a border
        mask[0, :], mask[:, 31] = 3, 4  # two wires
        write_images("source_masks", {f"{number}.png": mask})
    data = load_segmentation(SegmentationSettings(source="source", source_masks="source_masks", image_size=32))
    assert data.classes == list("01234")


@pytest.mark.parametrize(
    ("where", "value"),
    [
        (np.s_[7, 3, 3], 65535),
        (np.s_[:, 3, 3], 65535),
        (np.s_[7, 3], 40000),
        (np.s_[7], 65535),
        (np.s_[:, 3:7, 3:7], 65535),
        (np.s_[:, 9, 9], -9999),
    ],
)
def test_stray_values_do_not_flatten_a_collection(where, value):
    scans = np.stack([100 + 400 * disc(number) + RNG.integers(0, 20, (32, 32)) for number in range(20)])
    scans[where] = value
    np.save("scans.npy", scans.astype(np.int32))
    assert load_images("scans.npy", 32).value_range == (100, 519)


def test_a_bright_detail_still_sets_the_range():
    scans = RNG.integers(100, 120, (20, 64, 64))
    scans[:, 5:8, 5:8] = np.arange(20_000, 40_000, 1000)[:, None, None]
    np.save("stars.npy", scans)
    assert load_images("stars.npy", 64).value_range == (100, 39_000)


@pytest.mark.parametrize("white", [255, 245])
def test_white_icons_need_their_fourth_channel(white):
    icons = [np.dstack([np.full((32, 32, 3), white), 255 * disc(number)]).astype(np.uint8) for number in range(20)]
    write_images("icons", {f"{'ab'[number % 2]}/{number}.png": each for number, each in enumerate(icons)})
    with pytest.raises(UserError, match="--channels 4"):
        load_images("icons", 32)
    assert np.array_equal(load_images("icons", 32, DataSettings(channels=4)).images[0], icons[0].transpose(2, 0, 1))
    assert len(load_domains(DomainSettings(source=("icons",), channels=4), 32, 8).held_out[0].rows)


@pytest.mark.parametrize("shape", [(6, 26), (128, 9), (64,)])
def test_arrays_of_measurements_are_pointed_to_a_dataset(shape):
    np.savez("readings.npz", x=RNG.normal(size=(20, *shape)), y=np.arange(20) % 2)
    with pytest.raises(UserError, match="a Dataset of your own"):
        load_images("readings.npz", 32)


TEXTS = ['"Peace" rose in a garden', 'a pot of 5"', '"War" and "Peace"', "the cats'", "'tis a tulip"]


@pytest.mark.parametrize(
    ("name", "header", "gap"),
    [("captions.tsv", "file_name\ttext\n", "\t"), ("metadata.csv", "file_name,text\n", ","), ("captions.txt", "", " ")],
)
@pytest.mark.parametrize("is_quoted", [False, True])
def test_quote_marks_in_captions_stay(name, header, gap, is_quoted):
    write_images("data", {f"{number}.png": number for number in range(len(TEXTS))})
    cells = ['"' + each.replace('"', '""') + '"' for each in TEXTS] if is_quoted else TEXTS
    Path("data", name).write_text(header + "".join(f"{number}.png{gap}{each}\n" for number, each in enumerate(cells)))
    assert load_images("data", 8, captions=True).captions == TEXTS


@pytest.mark.parametrize("values", [np.arange(30) * 0.37 + 1, np.arange(30) * 997], ids=["fractions", "prices"])
@pytest.mark.parametrize("source", ["data", "data.npz", "data/list.txt"])
def test_measurements_are_no_classes_and_can_condition(source, values):
    write_images("data", {f"{number}.png": number for number in range(30)})
    Path("data/labels.csv").write_text("file_name,label\n" + "".join(f"{n}.png,{x}\n" for n, x in enumerate(values)))
    Path("data/list.txt").write_text("".join(f"{n}.png {x}\n" for n, x in enumerate(values)))
    np.savez("data.npz", x=np.zeros((30, 8, 8), np.uint8), label=values)
    with pytest.raises(UserError, match=r"(?s)measurements.*--embedding-column label"):
        load_images(source, 8, min_classes=2)
    data = load_images(source, 8, embedding_column="label")
    assert data.labels is None and data.embeddings[:, 0] == pytest.approx(values)


def test_a_missing_measurement_does_not_make_classes_of_the_others():
    write_images("data", {f"{number}.png": number for number in range(30)})
    Path("data/labels.csv").write_text("file_name,label\n" + "".join(f"{n}.png,{n / 7 or 'NA'}\n" for n in range(30)))
    with pytest.raises(UserError, match="measurements"):
        load_images("data", 8, min_classes=2)


def test_a_broken_table_of_captions_is_named():
    write_images("data", {f"{number}.png": number for number in range(3)})
    Path("data/metadata.tsv").write_text('file_name\ttext\n0.png\ta cat\n1.png\t"a dog\n2.png\ta cow\n')
    with pytest.raises(UserError, match="Line 3 of metadata.tsv opens a quote"):
        load_images("data", 8, captions=True)


def test_lists_of_numbers_as_labels_are_offered_as_embeddings():
    write_images("data", {f"{number}.png": number for number in range(4)})
    Path("data/dataset.json").write_text(json.dumps({"labels": [[f"{n}.png", [n, 0.5]] for n in range(4)]}))
    with pytest.raises(UserError, match="--embedding-column label"):
        train(train_cgan, f"{TINY} {QUIET} --data data")
    train(train_cgan, f"{TINY} {QUIET} --data data --embedding-column label --steps 1")


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (train_cgan, "--label-column colour size", "join them in one column"),
        (train_cgan, "--label-column colour --label_column=size", "join them in one column"),
        (train_domain_adaptation, "--source a --source b", "as in: --source a b"),
        (train_domain_adaptation, "--source-image-sizes 30000", "30,000 x 30,000 would take"),
        (train_domain_adaptation, "--source-batch-sizes 640000000", "A batch of 640,000,000"),
        (train_segmentation_adaptation, "--image-size 65536", "65,536 x 65,536 would take"),
        (train_segmentation_adaptation, "--source-batch-size 640000000", "A batch of 640,000,000"),
    ],
)
def test_flags_that_would_lose_a_value_or_fill_the_memory_are_refused_at_once(script, flags, message, capsys):
    with pytest.raises(UserError, match=message):
        train(script, f"--wandb disabled {flags}")
    assert "image(s)" not in capsys.readouterr().out


def test_a_run_says_that_the_targets_labels_do_not_train(pictures, capsys):
    shutil.copytree(pictures, "target", ignore=shutil.ignore_patterns("*.jsonl"))
    load_domains(DomainSettings(source=(str(pictures),), target="target"), 8, 8)
    assert "The 40 label(s) of the target do not train" in capsys.readouterr().out


def test_a_terminal_is_never_given_a_names_control_codes(capsys):
    write_images("data", {"\x1b[2Jcat/1.png": 1, "\x9bdog/1.png": 2})
    assert "\x1b[2Jcat" in load_images("data", 8).classes
    say("\x1b]0;title\x07\tand\nmore")
    said = capsys.readouterr().out + str(UserError("\x1b[2J"))
    assert r"\x1b[2Jcat" in said and "\tand\nmore" in said and not set("\x1b\x9b\x07") & set(said)


def test_help_into_a_closed_pipe_ends_quietly():
    process = subprocess.Popen([sys.executable, DCGAN, "--help"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)
