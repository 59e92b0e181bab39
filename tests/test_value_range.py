"""Images of more than 8 bits, and colour profiles, reach the network with their contrast and colours."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageOps

import train_cyclegan
import train_dcgan
import train_domain_adaptation
import train_pix2pix
from gan_common import UserError
from gan_common.data import DataSettings, PairSettings, load_crops, load_images, load_pairs
from gan_common.trained import TrainedModel, TranslateSettings, write_predictions, write_translations
from gan_common.trained.scoring import ScoreSettings, generator_subject
from support import QUIET, TINY, config, train, write_images

LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def deep(levels, low=500, step=10, kind=np.uint16):
    return (low + step * levels.astype(float)).astype(kind)


def shuffled(number):
    return np.random.default_rng(number).permutation(LEVELS.ravel()).reshape(16, 16)


@pytest.mark.parametrize(
    ("suffix", "low", "step", "kind"), [("png", 500, 10, "u2"), ("tif", -1000, 8, "i4"), ("tif", 0.5, 2**-6, "f4")]
)
def test_one_range_serves_the_whole_collection(suffix, low, step, kind, capsys):
    expected = [LEVELS // 2, LEVELS // 2 + 128, LEVELS // 4]
    write_images("data", {f"{n}.{suffix}": deep(expected[n], low, step, kind) for n in (0, 1)} | {"2.png": expected[2]})
    for _ in ("cold", "warm"):
        data = load_images("data", 16)
        assert np.array_equal(data.images[:, 0], expected) and data.value_range == (low, low + 255 * step)
        assert f"{low:g} is read as black and {low + 255 * step:g} as white" in capsys.readouterr().out


def test_a_given_range_clips_and_holes_do_not_count(capsys):
    write_images("data", {"a.png": deep(LEVELS)})
    data = load_images("data", 16, DataSettings(value_range=(500, 1350)))
    assert np.array_equal(data.images[0, 0], np.minimum(3 * LEVELS.astype(int), 255))
    assert "outside 500 to 1350 are clipped in 1 image" in capsys.readouterr().out
    with pytest.raises(UserError, match="--value-range needs a low value"):
        load_images("data", 16, DataSettings(value_range=(5, 5)))
    heights = deep(LEVELS, kind="f4")
    heights[1, :3] = np.nan, np.inf, -9999
    Image.fromarray(heights).save("map.tif", tiffinfo={42113: "-9999"})
    data = load_images("map.tif", 16)
    assert data.value_range == (500, 3050) and data.images[0, 0, 1, :4].tolist() == [0, 0, 0, 19]


def png_in_deep_colour(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def tiff(values, *, deflate=False):
    bands, body = values.shape[2], zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: 16, 257: 16, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: bands, 278: 16}
    tags |= {279: len(body)} | ({338: 0} if bands == 4 else {})
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("encode", [png_in_deep_colour, tiff, lambda values: tiff(values, deflate=True)])
def test_twelve_bits_of_colour(encode):
    levels = np.dstack([LEVELS, LEVELS.T, 255 - LEVELS])
    Path("scan.tif").write_bytes(encode(deep(levels)))
    assert np.array_equal(load_images("scan.tif", 16).images[0], levels.transpose(2, 0, 1))


def test_the_summary_says_what_became_of_a_fourth_band(capsys):
    opaque, clear = (Image.new("RGBA", (8, 8), (9, 9, 9, alpha)) for alpha in (255, 97))
    (write_images("data", {"a.png": opaque, "b.png": clear}) / "c.tif").write_bytes(tiff(np.dstack([LEVELS] * 4)))
    load_images("data", 8)
    summary = capsys.readouterr().out
    assert "laid over white in 1 image" in summary and "are dropped in 1" in summary and "--channels 4 keeps" in summary
    load_images("data", 8, DataSettings(channels=3))  # as for a classifier, whose channels are fixed
    summary = capsys.readouterr().out
    assert "laid over white in 1 image" in summary and "--channels" not in summary


BANDS = np.dstack([LEVELS, LEVELS.T, 255 - LEVELS, LEVELS // 128 * 255])


@pytest.mark.parametrize("kind", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(("photometric", "extra"), [("rgb", [0]), ("rgb", [2]), ("minisblack", [0, 0, 0])])
def test_four_bands_of_a_tiff_are_kept_as_they_are(kind, planar, photometric, extra):
    values = BANDS if kind == "u1" else deep(BANDS, kind=kind)
    values = values if planar == "contig" else values.transpose(2, 0, 1)
    tifffile.imwrite(
        "a.tif", values, photometric=photometric, extrasamples=extra, planarconfig=planar, compression="lzw"
    )
    assert np.array_equal(load_images("a.tif", 16, DataSettings(channels=4)).images[0], BANDS.transpose(2, 0, 1))
    if extra != [2]:
        assert np.array_equal(load_images("a.tif", 16).images[0], BANDS.transpose(2, 0, 1)[:3])


def test_a_fourth_channel_changes_none_of_the_others():
    write_images("data", {"1.png": BANDS, "2.png": BANDS[..., :3], "3.png": BANDS[..., 3]})
    np.save("deep.npy", deep(BANDS[None]))
    both, colour, grey = load_images("data", 8, DataSettings(channels=4)).images
    assert np.array_equal(both[:3], colour[:3]) and np.array_equal(both[3], grey[0]) and colour[3].min() == 255
    assert np.array_equal(load_images("deep.npy", 8, DataSettings(channels=4)).images[0], both)


@pytest.mark.parametrize(("shape", "planar"), [((16, 16, 13), "contig"), ((13, 16, 16), "separate")])
def test_thirteen_bands_are_refused_with_a_line_that_converts_them(shape, planar):
    tifffile.imwrite("old.tif", np.ones(shape, "u2"), photometric="minisblack", planarconfig=planar)
    with pytest.raises(UserError, match="it has 13 bands") as refusal:
        load_images("old.tif", 16)
    exec(
        re.search(r"tifffile.imwrite.*'\)", str(refusal.value))[0],
        {"tifffile": tifffile, "old": "old.tif", "new": "new.tif"},
    )
    assert load_images("new.tif", 16).images.shape == (1, 3, 16, 16)


def test_profiles_are_applied(capsys):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    write_images("data", {"4.png": deep(LEVELS)})
    for number, (mode, profile) in enumerate([("RGB", swapped), ("RGBA", swapped), ("RGB", srgb), ("RGB", b"junk")]):
        Image.new(mode, (16, 16), (200, 30, 30)).save(f"data/{number}.png", icc_profile=profile)
    red, blue = [200, 30, 30], [30, 30, 200]
    assert load_images("data", 16).images[:, :, -1, -1].tolist() == [blue, blue, red, red, [255] * 3]
    assert "does not fit is ignored in 1 image" in capsys.readouterr().out


def write_pairs():
    for n in range(4):
        write_images(
            "data/train", {f"A/{n}.png": deep(shuffled(n)), f"B/{n}.tif": deep(shuffled(9 + n), -2, 0.5, "f4")}
        )
    write_images("data/test", {"A/0.png": deep(LEVELS // 2), "B/0.tif": deep(LEVELS // 4, -2, 0.5, "f4")})


def test_test_pairs_take_each_sides_range_from_training():
    write_pairs()
    inputs, outputs = load_pairs("data", 16, PairSettings(input_column="A", output_column="B")).held_out
    assert np.array_equal(inputs[0, 0], LEVELS // 2) and np.array_equal(outputs[0, 0], LEVELS // 4)


def test_a_brighter_image_moves_no_other_out_of_training():
    write_images("data", {f"{n}.png": deep(shuffled(n)) for n in range(20)})
    before = load_crops("data", 16, DataSettings()).rows.tolist()
    write_images("data", {"20.png": deep(LEVELS, step=200)})
    assert [row for row in load_crops("data", 16, DataSettings()).rows if row < 20] == before


def test_translation_reads_in_the_range_of_training():
    write_pairs()
    flags = "--preset paper --image-size 32 --width 2 --batch-size 2 --norm-group 2 --steps 1 " + QUIET
    train(train_pix2pix, f"{flags} --data data --input-column A --output-column B --output-dir run")
    model = TrainedModel("run")
    assert model.config["value_range"] == config("run")["facts"]["data"]["value_range"] == [500, 3050]
    (path,) = write_translations(model, "data/test/A", TranslateSettings())
    expected, stretched = (
        np.asarray(model.translate(Image.fromarray(each))) for each in (LEVELS // 2, LEVELS // 2 * 2)
    )
    assert np.array_equal(Image.open(path), expected) and not np.array_equal(expected, stretched)
    assert np.array_equal(model.translate(Image.fromarray(deep(LEVELS // 2))), expected)
    (path,) = write_translations(model, "data/test/A", TranslateSettings(output_dir=Path("b"), value_range=(500, 1775)))
    assert np.array_equal(Image.open(path), stretched)

    train(train_cyclegan, f"{flags} --blocks 1 --data-a data/train/A --data-b data/train/B --output-dir cycle")
    assert [config(f"cycle/export/{name}")["value_range"] for name in ("", "b-to-a")] == [[500, 3050], [-2, 125.5]]


def test_scoring_and_predicting_read_in_the_range_of_training(monkeypatch):
    write_images("data", {f"{'ab'[n % 2]}/{n}.png": deep(shuffled(n)) for n in range(6)})
    write_images("dim", {"0.png": deep(np.full((16, 16), 40))})
    train(train_dcgan, f"{TINY} {QUIET} --steps 1 --data data --value-range -2050 3050 --output-dir gan")
    real = generator_subject("gan", ScoreSettings(data="dim"), torch.device("cpu")).real
    assert np.unique(real.images).tolist() == [148]

    flags = "--backbone small --width 2 --batch-size 2 --norm-group 2 --steps 1 --eval-every 0 --wandb disabled"
    train(train_domain_adaptation, f"{flags} --source data --target data --output-dir run")
    model = TrainedModel("run")
    monkeypatch.setattr(model, "classify", lambda images: [(str(each.max()), 1) for each in images])
    write_predictions(model, "dim", DataSettings(), Path("labels.csv"))
    assert "0.png,40," in Path("labels.csv").read_text()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["deep PNG", "deep TIFF", "grey TIFF"])
def test_every_orientation_is_turned_upright(kind, orientation):
    levels, exif = np.dstack([LEVELS, LEVELS.T, 255 - LEVELS]), Image.Exif()
    exif[274] = orientation
    if kind == "deep PNG":  # with the tag after its pixels
        png, body = png_in_deep_colour(deep(levels)), b"eXIf" + exif.tobytes()[6:]
        chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
        Path("a.tif").write_bytes(png[:-12] + chunk + png[-12:])
    elif kind == "deep TIFF":
        tifffile.imwrite("a.tif", deep(levels), photometric="rgb", extratags=[(274, "H", 1, orientation)])
    else:
        levels = LEVELS[:8]
        Image.fromarray(levels).save("a.tif", tiffinfo={274: orientation})
    stored = Image.fromarray(levels)
    stored.info["exif"] = exif.tobytes()
    upright = np.atleast_3d(np.asarray(ImageOps.exif_transpose(stored)))
    assert np.array_equal(load_images("a.tif", upright.shape[:2]).images[0], upright.transpose(2, 0, 1))
