"""Pairs as they are published, crops at the stored resolution, and label maps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gan_common import UserError
from gan_common.data import CropSettings, PairSettings, describe_pairs, load_crops, load_pairs
from gan_common.training import Draw
from gan_common.training.layout import Layout
from support import write_images

COLUMNS = {"input_column": "A", "output_column": "B"}


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def stripes(values, seed=0, side=50):
    rows, columns = np.indices((side, side))
    return np.uint8(values)[(rows + 2 * columns + 3 * seed) // 25 % len(values)]


def draw(data, layout):
    """As uint8, with the inputs and the outputs along the first axis."""
    batch = data.stream()(Draw(0, "crops", 1, 0, layout, torch.device("cpu")))
    return ((torch.stack(batch if isinstance(batch, tuple) else [batch]) + 1) * 127.5).round().byte().numpy()


@pytest.mark.parametrize(
    ("input", "output", "sides"),
    [
        ("LR/{:04}x4.png", "HR/{:04}.png", "LR HR"),
        ("in/noisy_{}_s25.bmp", "gt/clean-{:03}.png", "in gt"),
        ("img_{:03}_SRF_4_LR.png", "img_{:03}_SRF_4_HR.png", "LR HR"),
        ("DIV2K_train_LR_bicubic/X4/{:04}x4.png", "DIV2K_train_HR/{:04}.png", "LR HR"),
        ("trainA/{}_A.png", "trainB/{}_B.png", "A B"),
        ("{}/short.png", "{}/long.png", "short long"),
        ("left8bit/ulm/ulm_{}_left8bit.png", "fine/ulm/ulm_{}_fine_color.png", "left8bit fine"),
    ],
)
def test_partners_are_found_by_their_names_and_a_missing_file_shifts_none(input, output, sides, capsys):
    write_images("data", {input.format(n): noise(n, 18, 18) for n in range(1, 13)})
    write_images("data", {output.format(n): 255 - noise(n, 18, 18) for n in range(1, 13) if n != 4})
    first, second = sides.split()
    data = load_pairs("data", 16, PairSettings(input_column=first, output_column=second))
    inputs, outputs = np.split(data.training.images, 2, axis=3)
    assert len(inputs) == 11 and np.array_equal(inputs, 255 - outputs)
    said = capsys.readouterr().out
    assert f"{input.format(4)} ({second} has no files of that name)" in said
    assert "x4" not in input or f"{input.format(1)} with {output.format(1)}" in said


def test_files_are_never_paired_by_their_order():
    write_images("data", {f"A/{n}.png": n for n in range(5)} | {f"B/{n + 5}.png": n for n in range(5)})
    with pytest.raises(UserError, match="A/0.png and B/5.png, and files are never paired by their order.\nRename"):
        load_pairs("data", 16, PairSettings(**COLUMNS))


@pytest.mark.parametrize("small", ["DIV2K_train_LR_bicubic/X{k}/{n:04}x{k}.png", "LR/X{k}/{n:04}.png"])
@pytest.mark.parametrize(("side", "other"), [("input", "output"), ("output", "input")])
def test_a_side_with_several_versions_is_paired_once_one_is_named(small, side, other):
    write_images("data", {small.format(k=k, n=n): noise(n, 8, 8) for k in (2, 3, 4) for n in range(1, 4)})
    write_images("data", {f"DIV2K_train_HR/{n:04}.png": noise(n, 32, 32) for n in range(1, 4)})
    with pytest.raises(UserError, match=f"several versions, name one of their folders with .*--{side}-column"):
        describe_pairs("data", PairSettings(**{f"{side}_column": "LR", f"{other}_column": "HR"}))
    facts = describe_pairs("data", PairSettings(**{f"{side}_column": "X4", f"{other}_column": "HR"}))
    assert facts.enlargement == {"input": 4, "output": 0.25}[side]


def test_stored_crops_are_aligned_windows_from_all_over_each_picture_on_any_layout():
    def places(number, height, width):
        """Each pixel holds its own row and column, and its picture's number."""
        return np.uint8(np.dstack([*np.indices((height, width)), np.full((height, width), 40 * number)]))

    pictures = [places(number, *size) for number, size in enumerate([(20, 60), (45, 17), (16, 16)])]
    write_images("data/A", {f"{n}.png": each for n, each in enumerate(pictures)})
    write_images("data/B", {f"{n}.png": 255 - each for n, each in enumerate(pictures)})
    write_images("test", {"A/0.png": places(5, 30, 40), "B/0.png": 255 - places(5, 30, 40)})
    data = load_pairs("data", 16, PairSettings(**COLUMNS, resolution="stored"), test_source="test")
    inputs, outputs = whole = draw(data, Layout(1200))
    assert np.array_equal(inputs, 255 - outputs)
    seen, flipped = [np.zeros(each.shape[:2], bool) for each in pictures], 0
    for crop in inputs.transpose(0, 2, 3, 1):
        top, left, number = crop[..., 0].min(), crop[..., 1].min(), crop[0, 0, 2] // 40
        is_flipped = crop[0, 0, 1] != left
        assert np.array_equal(crop[:, ::-1] if is_flipped else crop, pictures[number][top : top + 16, left : left + 16])
        seen[number][top : top + 16, left : left + 16] = True
        flipped += is_flipped
    assert min(each.mean() for each in seen) > 0.99 and 500 < flipped < 700
    shares = [draw(data, Layout(1200, processes=7, rank=rank)) for rank in range(7)]
    assert np.array_equal(np.concatenate(shares, axis=1), whole)
    assert np.array_equal(data.held_out[0][0].permute(1, 2, 0), places(5, 30, 40)[7:23, 12:28])


def test_a_picture_smaller_than_the_crop_is_mirrored_and_grey_ones_join_colour_ones():
    write_images("data", {"0.png": noise(0, 5, 9), "1.png": noise(1, 16, 16, 3)})
    (crops,) = draw(load_crops("data", 16, CropSettings(resolution="stored")), Layout(20))
    mirrored = np.pad(noise(0, 5, 9), [(0, 11), (0, 7)], mode="symmetric")
    assert crops.shape == (20, 3, 16, 16) and any((crop == mirrored).all() for crop in crops)


@pytest.mark.parametrize("how", ["made", "from the corner", "from the whole"])
def test_super_resolution_trains_on_the_stored_pixels_with_inputs_that_line_up(how):
    """43 x 50 is no multiple of 4, so there are two ways to make a picture of 10 x 12 from it."""
    large = Image.fromarray(noise(0, 6, 6, 3)).resize((50, 43))
    kept = large if how == "from the whole" else large.crop((0, 0, 48, 40))
    small = kept.resize((12, 10))
    write_images("data", {"0.png": large} if how == "made" else {"A/0x4.png": small, "B/0.png": large})
    data = load_pairs("data", 16, PairSettings(make_input="small") if how == "made" else PairSettings(**COLUMNS))
    input, output = np.split(data.training.images[0].transpose(1, 2, 0), 2, axis=1)
    assert np.array_equal(output, kept) and np.array_equal(input, small.resize(kept.size))
    assert data.training.export_facts["enlargement"] == 4


def deep_scene(seed, brightest=9000):
    values = 500 + 10 * np.array(Image.fromarray(noise(seed, 4, 4)).resize((64, 64)), np.uint16)
    values[5, 9] = brightest
    return values


def shrunk(values, factor=4):
    return values.reshape(64 // factor, factor, -1, factor).mean((1, 3)).astype(values.dtype)


@pytest.mark.parametrize(("factor", "brightest"), [(4, 9000), (4, 65535), (2, 3050), (1, 9000)])
def test_deep_pairs_with_the_same_values_share_one_range(factor, brightest):
    for n, split in enumerate(["train", "train", "test"]):
        input, output = shrunk(deep_scene(n, brightest if factor > 1 else 600), factor), deep_scene(n, brightest)
        write_images(f"data/{split}", {f"A/{n}.png": input, f"B/{n}.png": output})
    settings = PairSettings(**COLUMNS, resolution="stored")
    assert describe_pairs("data", settings).is_super_resolution == (factor > 1)
    data = load_pairs("data", 32, settings)
    if brightest == 65535:  # a hot pixel, which is clipped
        assert data.training.value_range[1] < 9000
        return
    assert data.training.value_range[1] == brightest
    for input, output in [np.split(data.training.images[0], 2, axis=2), [each.numpy() for each in data.held_out]]:
        assert input.mean() == pytest.approx(output.mean(), abs=0.5)


@pytest.mark.parametrize("convert", [lambda values: np.float32(values / 9000), lambda values: np.uint8(values // 36)])
def test_an_enlargement_in_other_units_is_recognised_and_keeps_its_own_range(convert):
    write_images("data", {"A/0.tif": shrunk(deep_scene(0)), "B/0.tif": convert(deep_scene(0))})
    facts = describe_pairs("data", PairSettings(**COLUMNS))
    assert facts.is_super_resolution and not facts.has_one_range


@pytest.mark.parametrize(
    ("input", "output"), [(noise(0, 16, 16) // 4, 255 - noise(0, 64, 64) // 4), (shrunk(deep_scene(0)), deep_scene(1))]
)
def test_a_small_input_that_shows_something_else_is_no_super_resolution(input, output, capsys):
    write_images("data", {"A/0.png": input, "B/0.png": output})
    assert not describe_pairs("data", PairSettings(**COLUMNS)).is_super_resolution
    assert load_pairs("data", 16, PairSettings(**COLUMNS)).training.export_facts["enlargement"] == 1
    assert "larger than the inputs but look different" in capsys.readouterr().out


def with_a_palette(numbers):
    image = Image.fromarray(numbers).convert("P")
    image.putpalette([9, 0, 0, 0, 77, 0, 0, 0, 201])
    return image


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda n: stripes([0, 100, 200], n), {0, 100, 200}),
        (lambda n: stripes([0, 255], n) > 0, {0, 255}),
        (lambda n: stripes([0, 1, 2, 255], n), {0, 128, 64, 255}),  # spread out, for the network
        (lambda n: stripes([0, 1, 2], n).astype(np.uint16), {0, 128, 64}),
        (lambda n: with_a_palette(stripes([0, 1, 2], n)), {0, 9, 77, 201}),
    ],
)
def test_label_maps_are_recognised_and_never_interpolated(make, values, side):
    write_images("data", {f"{'AB'[side]}/{n}.png": make(n) for n in range(5)})
    write_images("data", {f"{'BA'[side]}/{n}.png": noise(n, 50, 50, 3) for n in range(5)})
    data = load_pairs("data", 16, PairSettings(**COLUMNS))
    assert set(np.unique(draw(data, Layout(8))[side])) == set(np.unique(data.held_out[side])) == values
    assert describe_pairs("data", PairSettings(**COLUMNS)).kinds[1 - side] == "picture"


def test_drawings_dark_pictures_and_depth_maps_are_no_label_maps_unless_the_flag_says_so():
    lines = np.where(np.indices((50, 50))[0] % 9, 255, 0).astype(np.uint8)
    pictures = {"drawing": lines, "dark": noise(0, 50, 50) // 32, "depth": stripes([1, 2]).astype(np.uint16) * 900}
    for name, picture in pictures.items():
        write_images(name, {"A/0.png": picture, "B/0.png": stripes([0, 100])})
        assert describe_pairs(name, PairSettings(**COLUMNS)).kinds == ("picture", "class colours")
    assert describe_pairs("drawing", PairSettings(**COLUMNS, label_maps="input")).kinds == ("class colours", "picture")
    assert describe_pairs("drawing", PairSettings(**COLUMNS, label_maps="none")).kinds == ("picture", "picture")


def test_one_half_of_a_picture_may_be_a_label_map():
    write_images("data", {"0.png": np.hstack([noise(0, 50, 50), stripes([0, 100, 200])])})
    Path("data/broken.png").write_text("no picture")
    data = load_pairs("data", 16, PairSettings(input_column="right", output_column="left", max_unreadable=0.5))
    inputs, outputs = draw(data, Layout(4))
    assert set(np.unique(inputs)) == {0, 100, 200} and len(np.unique(outputs)) > 50
