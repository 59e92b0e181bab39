"""The three translation scripts as a user meets them. Their updates are among the equivalence tests."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn

import train_autoencoder
import train_cyclegan
import train_dcgan
import train_pix2pix
import translate
from gan_common import UserError
from gan_common.data import DataSettings, PairSettings, load_crops, load_pairs
from gan_common.models import Autoencoder, ResidualTranslator, Restorer, UNet
from gan_common.run import load_export, parse_settings
from gan_common.trained import TrainedModel, TranslateSettings, write_translations
from gan_common.training import Draw, HistoryPool, keyed_rng
from gan_common.training.layout import Layout
from support import QUIET, TINY, assert_identical, last_checkpoint, metrics, train, write_images
from toy import toy

SMALL = "--image-size 16 --width 2 --batch-size 4 --log-every 1 --wandb disabled"
SCRIPTS = {
    "pix2pix": (train_pix2pix, "--preset paper --data {} --make-input grey"),
    "cyclegan": (train_cyclegan, "--preset paper --data-a {} --class-a b --class-b c --blocks 1 --pool-size 5"),
    "autoencoder": (train_autoencoder, "--data {} --d-start 1 --codes 16 --perceptual-weight 0"),
}
OUTPUTS = np.random.default_rng(0).integers(0, 256, (10, 18, 18, 3), dtype=np.uint8)
INPUTS = 255 - OUTPUTS


def run_script(name, pictures, flags):
    script, own = SCRIPTS[name]
    train(script, f"{SMALL} {own.format(pictures)} {flags}")


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def two_folders(first="data/A", second="data/B", suffix="bmp", rows=range(10)):
    write_images(first, {f"{n}.png": INPUTS[n] for n in rows})
    write_images(second, {f"{n}.{suffix}": OUTPUTS[n] for n in rows})


def as_columns():
    pq.write_table(pa.table({"B": list(map(png, OUTPUTS)), "A": list(map(png, INPUTS))}), "data.parquet")
    return "data.parquet", "A", "B"


def as_folders():
    two_folders()
    return "data", "A", "B"


def as_a_zip():
    with zipfile.ZipFile("data.zip", "w") as archive:
        for folder, images in {
            "set/trainA": INPUTS,
            "set/trainB": OUTPUTS,
            "set/testA": INPUTS[:2],
            "set/testB": OUTPUTS[:2],
        }.items():
            for n, image in enumerate(images):
                archive.writestr(f"{folder}/{n}.png", png(image))
    return "data.zip", "A", "B"


def as_halves():
    write_images("data", {f"{n}.png": np.hstack([OUTPUTS[n], INPUTS[n]]) for n in range(10)})
    return "data", "right", "left"


def pairs(source="data", input_column="A", output_column="B", **settings):
    return load_pairs(source, 16, PairSettings(input_column=input_column, output_column=output_column, **settings))


@pytest.mark.parametrize("write", [as_columns, as_folders, as_a_zip, as_halves])
def test_every_form_gives_the_same_pairs_with_one_crop_and_flip_for_both(write):
    data = pairs(*write())
    assert np.array_equal(data.training.images.transpose(0, 2, 3, 1), np.concatenate([INPUTS, OUTPUTS], axis=2))
    assert (len(data.rows), len(data.held_out[0])) == (
        (8, 2) if write is as_a_zip else (7, 3)
    )  # the zip has a test split
    inputs, outputs = data.stream()(Draw(0, "pairs", 1, 0, Layout(64), torch.device("cpu")))
    assert inputs.shape == (64, 3, 16, 16) and len(inputs.unique(dim=0)) > 40
    torch.testing.assert_close(inputs, -outputs)


def test_held_out_images_never_train():
    write_images("data", {f"{n}.png": 5 * n for n in range(50)})
    data = load_crops("data", 16, DataSettings())
    trained_on = data.stream()(Draw(0, "real", 1, 0, Layout(200), torch.device("cpu")))
    shades = [
        set(((each + 1) * 127.5).round().unique().tolist()) for each in (trained_on, data.held_out[0] / 127.5 - 1)
    ]
    assert (len(shades[0]), len(shades[1]), len(shades[0] | shades[1])) == (41, 9, 50)


def test_unmatched_and_unequal_pairs_are_named(capsys):
    two_folders()
    write_images("data", {"A/lonely.png": 0, "B/3.jpg": 0, "A/4.png": np.zeros((18, 36), np.uint8)})
    with pytest.raises(UserError, match=r"More than 10%.*A/3.png \(B has 2 files.*A/4.png \(the input is 2.00 times"):
        pairs()
    assert len(pairs(max_unreadable=0.5).training) == 8
    assert "A/lonely.png (B has no files of that name)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_column": None, "output_column": None}, "Say where the pairs are"),
        ({"output_column": "A"}, "Say where the pairs are"),
        ({"make_input": "grey"}, "Say where the pairs are"),
        ({"input_column": "x", "output_column": "y"}, "no folders or columns called x and y"),
        ({"input_column": None, "output_column": None, "make_input": "grey", "channels": 1}, "equal their outputs"),
    ],
)
def test_mistakes_about_pairs_are_refused(settings, message):
    two_folders()
    with pytest.raises(UserError, match=message):
        pairs(**settings)


def test_inputs_are_made_grey_or_small():
    write_images("data", {f"{n}.png": each for n, each in enumerate(OUTPUTS)})
    for make_input, make in {
        "grey": lambda image: image.convert("L").convert("RGB"),
        "small": lambda image: image.resize((4, 4)).resize((16, 16)),
    }.items():
        data = pairs("data", None, None, make_input=make_input, resolution="resized")
        inputs, outputs = (each[0].permute(1, 2, 0).numpy() for each in data.held_out)
        assert np.array_equal(inputs, make(Image.fromarray(outputs)))


def test_cyclegan_reads_one_folder_with_both_kinds_and_its_test_split(capsys):
    two_folders("data/trainA", "data/trainB", rows=range(3, 10))
    two_folders("data/testA", "data/testB", rows=range(3))
    train(train_cyclegan, f"{SMALL} {QUIET} --preset paper --data-a data --steps 1")
    assert "data, class B: 7 colour image(s) to train on, and 3 others" in capsys.readouterr().out
    with pytest.raises(UserError, match="no images of a class 'C'. Its classes are: A, B"):
        train(train_cyclegan, f"{SMALL} {QUIET} --preset paper --data-a data --class-b C")


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ("--data-a data", "class B: 5 colour image(s) to train on, and 2 others"),
        ("--data-a data --test-data test", "class B: 7 colour image(s) to train on, and 3 others"),
        ("--data-a data/trainA --data-b data/trainB --test-data test/A test/B", "B: 7 colour image(s) to train on"),
    ],
)
def test_cyclegan_needs_no_test_folders_and_takes_test_images(flags, counts, capsys):
    two_folders("data/trainA", "data/trainB", rows=range(3, 10))
    two_folders("test/A", "test/B", rows=range(3))
    a, b = train_cyclegan.load_both(parse_settings(train_cyclegan.Settings, args=f"{SMALL} {flags}".split()))
    assert counts in capsys.readouterr().out
    assert "test" not in flags or (a.held_out[0].int() + b.held_out[0] - 255).abs().max() <= 1


def test_cyclegan_trains_on_one_image_of_each_kind(quick_extractor, capsys):
    two_folders("data/trainA", "data/trainB", rows=[0])
    train(train_cyclegan, f"{SMALL} --preset paper --blocks 1 --data-a data --steps 1 --output-dir run")
    assert "nothing is held out" in capsys.readouterr().out
    assert len(list(Path("run/samples").glob("translated*"))) == 2
    assert not any(key.startswith("eval/") for key in metrics("run")[-1])


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_continues_bit_for_bit_and_translates_images_at_their_own_size(name, pictures, capsys):
    flags = f"{QUIET} --lr-schedule constant"
    run_script(name, pictures, f"{flags} --steps 4 --output-dir whole")
    for steps in (2, 4):
        run_script(name, pictures, f"{flags} --steps {steps} --output-dir halves")
    assert_identical(last_checkpoint("halves"), last_checkpoint("whole"))
    assert "model.translate(picture)" in Path("whole/export/README.md").read_text()

    wide = np.random.default_rng(0).integers(0, 256, (21, 50, 3), dtype=np.uint8)
    write_images("mine", {"wide.png": wide, "wide.jpg": 9, "more/dot.png": np.zeros((1, 1), np.uint8)})
    Path("mine/broken.png").write_text("no picture")
    translate.main("whole", "mine", TranslateSettings())
    sizes = {str(each.relative_to("translated")): Image.open(each).size for each in Path("translated").rglob("*.png")}
    assert sizes == {"wide.png": (8, 8), "wide-2.png": (50, 21), "more/dot.png": (1, 1)}
    assert "wide.png became wide-2.png" in capsys.readouterr().err
    given = np.asarray(Image.fromarray(wide).convert("L").convert("RGB")) if name == "pix2pix" else wide
    made = load_export("whole")(torch.tensor(given).permute(2, 0, 1)[None] / 127.5 - 1)
    expected = (made[0] if name == "autoencoder" else made)[0].permute(1, 2, 0).detach().add(1).mul(127.5)
    assert np.abs(np.asarray(Image.open("translated/wide-2.png")) - expected.numpy()).max() < 0.51


@pytest.mark.parametrize(
    ("name", "layers"), {"pix2pix": "down", "cyclegan": "second.main.0", "autoencoder": "encoder"}.items()
)
def test_a_run_starts_from_another_and_keeps_its_frozen_layers(name, layers, pictures, capsys):
    run_script(name, pictures, f"{QUIET} --steps 1 --output-dir old")
    run_script(name, pictures, f"{QUIET} --steps 1 --seed 1 --init-from old --freeze G.{layers} --output-dir new")
    said = capsys.readouterr().out
    assert "G: loaded" in said and "D: loaded" in said and "fresh" not in said
    old, new = last_checkpoint("old"), last_checkpoint("new")
    weights = {key for key in old if key.startswith("/G/network/")}
    frozen = {key for key in weights if key.startswith((f"/G/network/{layers}.", "/G/network/codebook"))}
    assert frozen < weights and all(torch.equal(old[key], new[key]) for key in frozen)
    assert 0 < max((old[key] - new[key]).abs().max() for key in weights) < 2e-3  # one step of Adam


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_default_run_needs_no_data_and_trains_in_bf16(name, quick_extractor):
    flags = "--d-start 1" if name == "autoencoder" else "--image-size 32"
    train(SCRIPTS[name][0], f"{SMALL} {flags} --steps 2 --eval-samples 8 --mixed-precision bf16 --output-dir run")
    row = metrics("run")[-1]
    assert row["train/d_skipped"] == row["train/g_skipped"] == 0
    expected = {
        "pix2pix": ["fd_resnet18", "l1", "psnr"],
        "cyclegan": ["a_to_b/fd_resnet18", "b_to_a/fd_resnet18"],
        "autoencoder": ["fd_resnet18", "l1", "psnr", "codebook_usage"],
    }
    assert all(row[f"eval/{key}"] > 0 for key in expected[name])
    assert len(list(Path("run/samples").glob("translated*"))) == (2 if name == "cyclegan" else 1)


def test_the_scores_and_the_grid_are_of_the_exported_network_on_held_out_pairs(pictures, quick_extractor):
    run_script("pix2pix", pictures, "--steps 2 --output-dir run")
    inputs, targets = load_pairs(str(pictures), 16, PairSettings(make_input="grey")).held_out
    outputs = (load_export("run")(inputs / 127.5 - 1).detach() + 1) * 127.5
    row, errors = metrics("run")[-1], (outputs - targets).flatten(1)
    assert row["eval/l1"] == pytest.approx(errors.abs().mean().item() / 255, rel=1e-4)
    assert row["eval/psnr"] == pytest.approx(
        (20 * (255 / errors.square().mean(1).sqrt()).log10()).mean().item(), rel=1e-4
    )
    grid = torch.tensor(np.array(Image.open("run/samples/translated-000002.png"))).permute(2, 0, 1)
    for column, images in enumerate([inputs, outputs, targets]):
        assert (grid[:, 2:98:6, 2 + 98 * column :][:, :, :96:6] - images[0].float()).abs().max() < 0.51


@pytest.mark.parametrize("name", SCRIPTS)
def test_fp16_finds_a_loss_scale_and_trains(name, pictures):
    flags = f"{QUIET} --mixed-precision fp16 --batch-size 2 --steps 12 --log-every 1 --output-dir run"
    run_script(name, pictures, flags)
    rows = metrics("run")
    for player in "gd":  # a skipped update has no norm, and any step may be one
        updates = [row for row in rows if row.get(f"train/{player}_grad_norm")]
        turns = sum(f"train/{player}_loss" in row for row in rows)
        assert len(updates) > 2 and len(updates) + rows[-1][f"train/{player}_skipped"] == turns


def test_cyclegans_two_exports_are_its_two_generators(pictures):
    run_script("cyclegan", pictures, f"{QUIET} --steps 1 --output-dir run")
    for export, part in {"run/export": "first", "run/export/b-to-a": "second"}.items():
        assert torch.equal(
            load_export(export).main[0][0].weight, last_checkpoint("run")[f"/G/network/{part}.main.0.0.weight"]
        )


def test_super_resolution_enlarges_and_other_models_are_refused(pictures, capsys):
    flags = "--make-input small --discriminator patch --lr 0 --steps 1 --output-dir run"
    train(train_pix2pix, f"{SMALL} {QUIET} --data {pictures} {flags}")
    model, small = TrainedModel("run"), Image.fromarray(np.tile(OUTPUTS[0], (4, 5, 1)))
    assert model.translate(Image.new("RGBA", (5, 7))).size == (20, 28)
    write_images("mine", {"small.png": small, "sprite.png": Image.new("RGBA", (5, 7))})
    path, _ = write_translations(model, "mine", TranslateSettings(tile_size=256))
    said = capsys.readouterr().out
    assert "laid over white in 1 image" in said and "--channels" not in said
    assert np.array_equal(Image.open(path), small.resize((360, 288)))  # it starts as bicubic interpolation
    with pytest.raises(UserError, match="small.png: The result would be 20,000 x 16,000 px.*--image-size 3534"):
        write_translations(model, "mine", TranslateSettings(image_size=4000))
    with pytest.raises(UserError, match="Use translate.py"):
        model.sample()
    with pytest.raises(UserError, match="inside the data"):
        write_translations(model, ".", TranslateSettings())
    train(train_dcgan, f"{TINY} {QUIET} --data {pictures} --steps 1 --output-dir gan")
    with pytest.raises(UserError, match="is for generation and not translation. Use sample.py"):
        write_translations(TrainedModel("gan"), str(pictures), TranslateSettings())


def test_translate_takes_the_input_half_and_gives_label_maps_their_own_values():
    numbers = np.uint8([3, 4, 9])[np.indices((18, 18)).sum(0) // 12]
    write_images("data", {f"{n}.png": np.hstack([numbers, OUTPUTS[n, ..., 0]]) for n in range(3)})
    flags = "--data data --input-column right --output-column left --lr 0.02 --steps 10 --output-dir run"
    train(train_pix2pix, f"{SMALL} {QUIET} --preset paper {flags}")
    write_images("mine", {"both.png": Image.open("data/0.png"), "input.png": OUTPUTS[0, ..., 0]})
    both, input = map(Image.open, write_translations(TrainedModel("run"), "mine", TranslateSettings()))
    assert both.size == (18, 18) and np.array_equal(both, input)
    assert set(np.unique(both)) <= {3, 4, 9} and len(np.unique(both)) > 1
    whole = TranslateSettings(input_half="none", output_dir=Path("whole"))
    assert Image.open(write_translations(TrainedModel("run"), "mine", whole)[0]).size == (36, 18)

    model = TrainedModel("run")
    for proportions, halved, left_whole, in_doubt in [
        ((2, 2), [2], [1, 4 / 3, 16 / 9], [3]),
        ((4 / 3, 4), [3, 4], [2 / 3, 1], [4 / 3, 2, 5]),
        ((4 / 3, 4 / 3), [], [2 / 3, 3 / 2], [4 / 3]),
    ]:
        model.config["data"]["side_by_side"] = proportions
        translator = model.translator()
        for ratio in halved + left_whole:
            half = translator.input_half(Image.new("L", (round(18 * ratio), 18)))
            assert half == ("right" if ratio in halved else "none")
        for ratio in in_doubt:
            write_images("odd", {"photo.png": Image.new("L", (round(18 * ratio), 18))})
            with pytest.raises(UserError, match="photo.png: .*\nPass --input-half right .* --input-half none"):
                write_translations(model, "odd", TranslateSettings(output_dir=Path("unused")))


def test_four_channels_go_from_the_data_to_the_results():
    sprites = {f"{n}.png": np.dstack([OUTPUTS[n], INPUTS[n, ..., 0]]) for n in range(3)}
    flags = "--data data --channels 4 --make-input grey --generator restorer --lr 0 --steps 1 --output-dir run"
    write_images("data", sprites)
    train(train_pix2pix, f"{SMALL} {QUIET} --preset paper {flags}")
    result = Image.open(write_translations(TrainedModel("run"), "data", TranslateSettings())[0])
    assert np.array_equal(result.getchannel("A"), INPUTS[0, ..., 0])
    assert np.array_equal(result.getchannel("R"), Image.fromarray(OUTPUTS[0]).convert("L"))


def test_a_users_network_of_one_size_keeps_the_pictures_size_and_no_name_leads_out_of_the_folder():
    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(48, 48), nn.Unflatten(1, (3, 4, 4)))

    t = toy(build(), output_dir="run")
    for batch in t.batches():
        t.play(t.G, batch, lambda micro: t.G(micro.z[:, :, None, None].expand(-1, -1, 4, 4).clone()).mean())
    t.run.finish(t.G)
    cells = [{"bytes": png(OUTPUTS[0]), "path": name} for name in ("../up.png", "/root.png")]
    pq.write_table(pa.table({"image": cells}), "data.parquet")
    paths = write_translations(TrainedModel("run", network=build), "data.parquet", TranslateSettings())
    assert paths == [Path("translated/up.png"), Path("translated/root.png")] and Image.open(paths[0]).size == (18, 18)


@pytest.mark.parametrize(
    "network", [UNet(48, 1, 2), Restorer(32, 1, 2), ResidualTranslator(32, 1, 2, 1), Autoencoder(32, 1, 2)]
)
def test_the_networks_keep_any_size(network):
    for shape in [(48, 48), (3, 70), (33, 17)]:
        output = network.eval()(torch.randn(1, 1, *shape))
        assert getattr(output, "images", output).shape == (1, 1, *shape)


def test_the_pool_loses_no_fake_and_gives_old_ones_half_of_the_time():
    pool, fakes = HistoryPool(10), torch.arange(1010.0)[:, None]
    given = pool.exchange(fakes, keyed_rng(0))
    kept = torch.stack(pool.state_dict()["images"])
    assert sorted(torch.cat([given[10:], kept]).flatten().tolist()) == fakes.flatten().tolist()
    assert (given[10:] < fakes[10:]).float().mean() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(HistoryPool(0).exchange(fakes, keyed_rng(0)), fakes)
