"""A picture that is scored never trains, whatever it is called and wherever it is. Pairs are those of their rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import train_domain_adaptation
import train_pix2pix
from gan_common import UserError
from gan_common.data import DataSettings, DomainSettings, PairSettings, load_crops, load_domains, load_pairs
from gan_common.data.held_out import Contents
from support import QUIET, config, train, write_images
from toy import toy

SMALL = f"--image-size 16 --width 2 --batch-size 2 {QUIET} --output-dir run"
PIX2PIX = f"{SMALL} --discriminator patch"


def picture(number):
    """Smooth noise, with its number in the green of every pixel."""
    noise = Image.fromarray(np.random.default_rng(number).integers(30, 226, (5, 5, 3), dtype=np.uint8))
    pixels = np.array(noise.resize((32, 32), Image.Resampling.BICUBIC))
    pixels[..., 1] = number
    return pixels


def write(folder, numbers, name="{}.png"):
    return write_images(folder, {name.format(number): picture(number) for number in numbers})


def numbers_in(images):
    return np.asarray(images)[:, 1].mean((1, 2)).round().astype(int).tolist()


def split(source, size=16, **options):
    crops = load_crops(source, size, DataSettings(), **options)
    return set(numbers_in(crops.training.images[crops.rows])), set(numbers_in(crops.held_out[0]))


def rows_of(crops):
    return list(zip(*map(numbers_in, np.split(crops.training.images, 2, axis=3)), strict=True))


def test_test_images_inside_the_data_do_not_train(capsys):
    write("n", range(20))
    write("n/test", range(20, 50))
    assert split("n", test_source="n/test") == (set(range(20)), set(range(20, 50)))
    assert "left out 30 that show the same pictures" in capsys.readouterr().out
    assert split("n/test", test_source="n") == (set(range(20, 50)), set(range(20)))


@pytest.mark.parametrize("test_source", ["n", "n/", "./n", "link", "renamed", "n.zip"])
def test_test_images_that_are_the_data_count_as_none(test_source):
    write("n", range(40))
    write("renamed", range(40), "a/x{}.bmp")
    Path("link").symlink_to("n")
    shutil.make_archive("n", "zip", "n")
    trained, scored = split("n", test_source=test_source)
    assert (trained, scored) == split("n") and trained == set(range(40)) - scored and 2 <= len(scored) <= 16


def test_a_test_split_that_repeats_training_images_keeps_them():
    write("data/train", range(20))
    write("data/test", range(15, 25))
    assert split("data") == (set(range(15)), set(range(15, 25)))


@pytest.mark.parametrize(
    "layout", ["train/A train/B test/A", "trainA trainB testA", "A/train B A/test", "trainA trainB elsewhere"]
)
def test_a_class_without_test_images_holds_out_its_own(layout):
    for folder, numbers in zip(layout.split(), [range(20), range(20, 50), range(50, 55)], strict=True):
        write("elsewhere" if folder == "elsewhere" else f"data/{folder}", numbers)
    trained, scored = split("data", only_class="B")
    assert scored and trained == set(range(20, 50)) - scored and scored < set(range(20, 50))
    if "test" in layout:
        assert split("data", only_class="A") == (set(range(20)), set(range(50, 55)))


@pytest.mark.parametrize("again", ["copy/{}.png", "{} (1).bmp", "{}.jpg", "larger"])
def test_a_picture_that_was_saved_twice_is_on_one_side(again):
    write("data", range(60))
    if again == "larger":
        write_images("data", {f"big-{n}.png": Image.fromarray(picture(n)).resize((80, 80)) for n in range(60)})
    else:
        write("data", range(60), again)
    trained, scored = split("data")
    assert not trained & scored and trained | scored == set(range(60)) and len(trained) > 25


def test_names_sizes_and_new_files_move_no_picture():
    write("data", range(60))
    trained, scored = split("data")
    write_images("renamed", {f"{n % 3}/{99 - n}.bmp": picture(n) for n in range(60)})
    assert split("renamed") == split("data", size=24) == (trained, scored)
    write("data", range(60, 65), "0-{}.png")
    assert [each & set(range(60)) for each in split("data")] == [trained, scored]


@settings(max_examples=20)
@given(st.integers(3, 300), st.integers(0, 99))
def test_any_number_of_pictures_gives_some_to_score_and_most_to_train(count, seed):
    contents = Contents.of(np.random.default_rng(seed).integers(0, 256, (count, 3, 16, 16), dtype=np.uint8))
    held_out = contents.to_hold_out(0.2, 40)
    assert min(2, round(count / 5)) <= len(held_out) <= min(40, 2 * round(count / 5)) and len(held_out) < count
    assert np.array_equal(np.flatnonzero(contents.are_in(contents[held_out])), held_out)


def test_pictures_that_all_look_alike_still_train():
    noise = np.random.default_rng(0).integers(0, 3, (40, 32, 32, 3), dtype=np.uint8)
    write_images("data", {f"{n}.png": picture(0) + each for n, each in enumerate(noise)})
    crops = load_crops("data", 16, DataSettings())
    assert len(crops.rows) + len(crops.held_out[0]) == 40


ROWS = [(n, 100 + (3 * n + 1) % 10) for n in range(10)] + [(10, 101)]  # no output is in its input's place


def write_table(name="metadata.csv", cells="A/{}.png,B/{}.png", rows=ROWS):
    write_images(
        "data", {f"A/{a}.png": picture(a) for a, _ in rows} | {f"B/{b - 100}.png": picture(b) for _, b in rows}
    )
    Path("data", name).write_text("\n".join(["A,B", *(cells.format(a, b - 100) for a, b in rows)]))


def pairs(source="data", **options):
    return load_pairs(source, 16, PairSettings(input_column="A", output_column="B", **options))


@pytest.mark.parametrize("cells", ["A/{}.png,B/{}.png", "{}.png,{}.png", "{},{}"])
@pytest.mark.parametrize(("name", "label_file"), [("metadata.csv", None), ("mine.csv", None), ("mine.csv", "mine.csv")])
def test_pairs_are_the_rows_of_their_table(cells, name, label_file):
    write_table(name, cells)
    assert rows_of(pairs(label_file=label_file)) == ROWS


def test_pairs_come_from_json_lines_in_a_zip_and_from_arrays():
    write_table()
    Path("data/metadata.csv").unlink()
    rows = [{"A": f"A/{a}.png", "B": f"B/{b - 100}.png", "split": "test" if a < 3 else "train"} for a, b in ROWS]
    Path("data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    crops = pairs(shutil.make_archive("data", "zip", "data"))
    assert rows_of(crops) == ROWS[3:] and list(zip(*map(numbers_in, crops.held_out), strict=True)) == ROWS[:3]
    np.savez("data.npz", A=[picture(a) for a, _ in ROWS], B=[picture(b) for _, b in ROWS])
    assert rows_of(pairs("data.npz")) == ROWS


def test_a_row_that_lacks_an_image_is_named_and_shifts_no_other(capsys):
    write_table()
    Path("data/A/2.png").unlink()
    Path("data/B/6.png").unlink()
    assert rows_of(pairs()) == [row for row in ROWS if row[0] not in (2, 5)]
    said = capsys.readouterr().out
    assert "no such image: A/2.png" in said and "A/5.png (there is no image 'B/6.png')" in said
    shutil.copy("data/metadata.csv", "data/one.csv")
    Path("data/two.csv").write_text("\n".join(Path("data/one.csv").read_text().splitlines()[:5]))
    Path("data/metadata.csv").unlink()
    with pytest.raises(UserError, match="(?s)Several tables.*one.csv.*two.csv"):
        pairs()


def test_the_mirror_image_of_a_test_picture_does_not_train():
    write("data/train", range(10))
    write_images("data/test", {"a.png": picture(3)[:, ::-1], "b.png": picture(20)})
    assert load_crops("data", 16, DataSettings()).rows.tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_pairs_that_share_a_picture_stay_together_unless_many_do():
    write_table(rows=[(n, 100 + n // 3) for n in range(60)])
    crops = pairs()
    assert not {rows_of(crops)[row][1] for row in crops.rows} & set(numbers_in(crops.held_out[1]))
    assert len(crops.rows) + len(crops.held_out[0]) == 60
    write_table(rows=[(n, 100) for n in range(60)])  # as with empty masks
    assert 36 <= len(pairs().rows) < 60


def labelled(folder, numbers):
    return write_images(folder, {f"{'ab'[n % 2]}/{n}.png": picture(n) for n in numbers})


def shown(part):
    return set(numbers_in(part.data.images[part.rows]))


def test_what_a_source_holds_out_trains_in_no_source_and_stays_when_files_are_added():
    labelled("one", range(80))
    write("one/a", range(0, 80, 2), "copy-{}.bmp")
    labelled("two", range(40, 120))
    both = DomainSettings(source=("one", "two"), source_image_sizes=(8, 12))
    domains = load_domains(both, 8, 4)
    trained, held_out = (set().union(*map(shown, parts)) for parts in (domains.sources, domains.held_out))
    assert trained == set(range(120)) - held_out and 4 < len(held_out) < 24
    labelled("one", [200])
    assert set().union(*map(shown, load_domains(both, 8, 4).held_out)) - {200} == held_out


def test_the_targets_test_images_train_neither_as_source_nor_as_target():
    labelled("source", range(40))
    labelled("target", range(50, 80))
    labelled("test", [*range(35, 40), *range(50, 60)])
    domains = load_domains(DomainSettings(source=("source",), target="target", target_test="test"), 8, 4)
    assert len(domains.test.rows) == 15 and shown(domains.target) == set(range(60, 80))
    assert not shown(domains.sources[0]) & shown(domains.test)


@pytest.mark.parametrize("choice", [{"target": "source"}, {"target_test": "source/"}])
def test_a_target_is_not_scored_on_what_a_source_taught(choice):
    labelled("source", range(40))
    domains = load_domains(DomainSettings(source=("source",), **choice), 8, 4)
    assert shown(domains.test) == shown(domains.held_out[0]) == set(range(40)) - shown(domains.sources[0])


@pytest.mark.parametrize("choice", [{"target": "colour"}, {"target_test": "colour"}])
def test_a_grey_source_leaves_the_target_its_colour(choice):
    write_images("grey", {f"{'ab'[n % 2]}/{n}.png": picture(n)[..., 0] for n in range(10)})
    labelled("colour", range(20, 24))
    domains = load_domains(DomainSettings(source=("grey",), **choice), 8, 4)
    assert shown(domains.test) == set(range(20, 24)) and domains.channels == domains.sources[0].data.channels == 3
    assert load_domains(DomainSettings(source=("grey",), channels=1, **choice), 8, 4).test.data.channels == 1


def test_a_run_does_not_go_on_to_score_what_it_has_trained_on():
    write("data", range(20))
    write("test", range(20, 25))
    with pytest.raises(UserError, match="inside the data"):
        train(train_pix2pix, f"{PIX2PIX} --data data --make-input grey --test-data test --output-dir test/run")
    train(train_pix2pix, f"{PIX2PIX} --data data --make-input grey --test-data test --steps 1")
    with pytest.raises(UserError, match="choice of images to train on was"):
        train(train_pix2pix, f"{PIX2PIX} --data data --make-input grey --steps 2")


def test_an_earlier_run_whose_pairs_were_misread_opens_and_is_pointed_to_init_from():
    write_table("mine.csv", rows=ROWS[:10])
    flags = f"{PIX2PIX} --data data --input-column A --output-column B --label-file mine.csv"
    train(train_pix2pix, f"{flags} --steps 1")
    then = {key: each for key, each in config("run").items() if key != "data_rules"}
    then["facts"]["data"]["fingerprint"] = "of other pairs"
    Path("run/config.json").write_text(json.dumps(then))
    with pytest.raises(UserError, match="--init-from run"):
        train(train_pix2pix, f"{flags} --steps 2")
    train(train_pix2pix, f"{flags} --steps 1 --init-from run --output-dir new")


def test_an_earlier_run_keeps_its_grey_target():
    write_images("grey", {f"{'ab'[n % 2]}/{n}.png": picture(n)[..., 0] for n in range(10)})
    labelled("colour", range(20, 24))
    flags = "--backbone small --width 2 --batch-size 2 --wandb disabled --source grey --target colour --output-dir run"
    train(train_domain_adaptation, f"{flags.replace('--target colour', '--target grey')} --eval-every 0 --steps 1")
    then = {key: each for key, each in config("run").items() if key != "data_rules"}
    then["facts"]["domains"] = {key: each for key, each in then["facts"]["domains"].items() if key.startswith("source")}
    Path("run/config.json").write_text(json.dumps(then))
    train(train_domain_adaptation, f"{flags} --eval-every 0 --steps 2")
    assert (config("run/export")["step"], config("run/export")["data"]["channels"]) == (2, 1)


def test_an_earlier_run_refuses_data_that_was_split_before_it_was_opened():
    crops = load_crops(str(write("data", range(10))), 16, DataSettings())
    list(toy().run.steps())
    Path("run/config.json").write_text(json.dumps(config("run") | {"data_rules": 1}))
    run = toy(steps=9).run
    run.track(data=crops.training)
    with pytest.raises(UserError, match="Load the data after"):
        next(run.steps())
