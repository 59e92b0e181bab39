"""Masks as people save them, the script's update against a plain loop, its scores, and its predictions."""

from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from PIL import ExifTags, Image
from torch.nn import functional as F

import predict
import train_segmentation_adaptation as script
from equivalence import plain
from gan_common import UserError
from gan_common.data import IGNORED, SegmentationSettings, load_segmentation
from gan_common.models import MapDiscriminator, Segmenter, ToneCurves, likeliest_classes
from gan_common.run import Run, accelerator_options, parse_settings
from gan_common.training import Player
from support import config, difference, exported, metrics, train, write_images

FOLDERS = "--source day --source-masks masks --target dusk --target-test test --target-test-masks truth"
FLAGS = f"{FOLDERS} --backbone small --width 4 --image-size 16 --batch-size 2 --log-every 1 --wandb disabled"
RGB = np.array([[0, 0, 0], [128, 64, 128], [220, 20, 60], [224, 224, 192]], np.uint8)


def scene(number, height=16, width=24):
    """Blocks of the classes 0 to 2, and 3 for void."""
    blocks = np.random.default_rng(number).permutation([0, 0, 1, 1, 2, 2, 3, number % 4]).reshape(2, 4)
    return blocks.repeat(height // 2, 0).repeat(width // 4, 1)


def photo(number, *size, light=1.0):
    classes = scene(number, *size)
    noise = np.random.default_rng(number).integers(0, 30, (*classes.shape, 3))
    return (light * (RGB[classes] + noise)).astype(np.uint8)


def stored_as(values, dtype=np.uint8):
    return lambda classes, number=0: Image.fromarray(np.array(values, dtype)[classes])


NUMBERS, COLOURS = stored_as([0, 1, 2, 255]), stored_as(RGB)


def with_palette(classes, number=0):
    mask, palette = NUMBERS(classes), np.zeros((256, 3), np.uint8)
    palette[[0, 1, 2, 255]] = RGB
    mask.putpalette(palette.tobytes())
    return mask


def with_its_own_palette(classes, number):
    mask = Image.fromarray(((classes + number) % 4).astype(np.uint8))
    mask.putpalette(np.roll(RGB, number, 0).tobytes())
    return mask


def with_a_clear_index(classes, number):
    mask = with_its_own_palette(classes, number)
    mask.info["transparency"] = (3 + number) % 4
    return mask


def one_bit_now_and_then(classes, number):
    return stored_as([0, 255, 255, 0])(classes).convert("1" if number % 2 else "L")


def write_source(save=NUMBERS, name="{}.png"):
    write_images("day", {f"{number}.png": photo(number, 32, 48) for number in range(4)})
    write_images("masks", {name.format(number): save(scene(number, 32, 48), number) for number in range(4)})


def write_domains(save=NUMBERS):
    write_source(save)
    write_images("dusk", {f"{number}.png": photo(number, 16, 32, light=0.4) for number in range(4, 9)})
    sizes = {10: (20, 28), 11: (38, 52), 12: (30, 16)}
    write_images("test", {f"{number}.png": photo(number, *size, light=0.4) for number, size in sizes.items()})
    write_images("truth", {f"{number}.png": save(scene(number, *size), number) for number, size in sizes.items()})


def load(**settings):
    return load_segmentation(
        SegmentationSettings(**{"source": "day", "source_masks": "masks", "image_size": 16} | settings)
    )


def assert_labels(data, labels=(0, 1, 2, IGNORED), numbers=range(4)):
    assert np.array_equal(data.source_labels.images[:, 0], [np.array(labels)[scene(each)] for each in numbers])


THREE, TWO, HEX = [0, 1, 2, IGNORED], [0, 1, 1, 0], ["#000000", "#804080", "#dc143c"]
ON_A_LAYER = stored_as([[0, 0, 0, 255], [220, 20, 60, 255], [0, 0, 0, 0], [224, 224, 192, 255]])
FORMS = {
    "layer": (ON_A_LAYER, "{}.png", {"ignore_colour": ("e0e0c0",)}, ["#000000", "#dc143c", "transparent"], THREE),
    "black on a layer": (
        stored_as([[0, 255], [0, 0], [9, 0], [0, 255]]),
        "{}.png",
        {},
        ["#000000", "transparent"],
        TWO,
    ),
    "clear void": (with_a_clear_index, "{}.png", {"ignore_colour": ("transparent",)}, HEX, THREE),
    "palette less a colour": (
        with_palette,
        "{}.png",
        {"ignore_colour": ("804080",)},
        ["0", "2"],
        [0, IGNORED, 1, IGNORED],
    ),
    "palettes and colours": (
        lambda classes, number: (with_palette if number else COLOURS)(classes),
        "{}.png",
        {},
        HEX,
        THREE,
    ),
    "numbers": (NUMBERS, "{}.png", {}, ["0", "1", "2"], THREE),
    "gaps": (stored_as([7, 11, 26, 255]), "{}_gtFine_labelIds.png", {}, ["7", "11", "26"], THREE),
    "own void": (stored_as([0, 1, 2, 11]), "mask_{}.png", {"ignore_index": (11,)}, ["0", "1", "2"], THREE),
    "no void": (NUMBERS, "{}.png", {"ignore_index": (-1,)}, ["0", "1", "2", "255"], [0, 1, 2, 3]),
    "palette": (with_palette, "sub/{}.png", {}, ["0", "1", "2"], THREE),
    "numbers as RGB": (lambda *each: NUMBERS(*each).convert("RGBA"), "{}.png", {}, ["0", "1", "2"], THREE),
    "colours": (COLOURS, "{}_L.png", {"ignore_colour": ("E0E0C0",)}, HEX, THREE),
    "shrunk colours": (with_its_own_palette, "{}.png", {}, [*HEX, "#e0e0c0"], [0, 1, 2, 3]),
    "16 bits": (stored_as([0, 1, 700, 65535], np.uint16), "{}.png", {}, ["0", "1", "700"], THREE),
    "signed": (stored_as([0, 1, 2, -1], np.int32), "{}.tif", {}, ["0", "1", "2"], THREE),
    "floats": (stored_as([0, 1, 2, 255], np.float32), "{}.tif", {}, ["0", "1", "2"], THREE),
    "0 and 255": (one_bit_now_and_then, "{}.png", {}, ["0", "255"], TWO),
    "0 and 65535": (stored_as([0, 65535, 65535, 0], np.uint16), "{}.png", {}, ["0", "65535"], TWO),
    "three greys": (stored_as([0, 128, 255, 0]), "{}.png", {}, ["0", "128", "255"], [0, 1, 2, 0]),
    "JPEG": (stored_as([0, 255, 255, 0]), "{}.jpg", {}, ["0", "255"], TWO),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_mask_gives_the_right_labels(form):
    save, name, settings, classes, labels = FORMS[form]
    write_source(save, name)
    data = load(**settings)
    assert data.classes == classes
    assert_labels(data, labels)


def test_a_palette_that_shows_nothing_is_not_used_for_pictures():
    write_source(lambda *each: NUMBERS(*each).convert("P"))
    assert (load().classes, load().colours) == (["0", "1", "2"], [])


def test_arrays_are_matched_by_row():
    images, masks = np.stack([photo(each) for each in range(4)]), np.stack([NUMBERS(scene(each)) for each in range(4)])
    np.save("images.npy", images)
    np.save("masks.npy", masks.astype(np.int64))
    np.savez("both.npz", image=images, mask=masks)
    assert_labels(load(source="images.npy", source_masks="masks.npy"))
    assert_labels(load(source="both.npz", source_masks=None, image_column="image", mask_column="mask"))
    np.save("masks.npy", np.concatenate([masks, masks]))
    with pytest.raises(UserError, match="8 rows for 4 images"):
        load(source="images.npy", source_masks="masks.npy")


def test_labels_follow_their_images_past_an_unreadable_one_and_after_a_mask_changes():
    write_source()
    Path("day/1.png").write_bytes(b"broken")
    assert_labels(load(max_unreadable=0.5), numbers=[0, 2, 3])
    write_images("masks", {"2.png": NUMBERS(scene(9))})
    assert_labels(load(max_unreadable=0.5), numbers=[0, 9, 3])


def smoothed():
    rows, columns = np.mgrid[:32, :48]
    return (255 * (np.hypot(rows - 15.3, columns - 20.1) - 11).clip(0, 1)).astype(np.uint8)


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"day/7.png": photo(7)}, {}, "7.png has none"),
        ({"masks/2.tif": NUMBERS(scene(2))}, {}, "2.png has 2.png, 2.tif"),
        ({"masks/2.png": NUMBERS(scene(2).T)}, {}, "same proportions"),
        ({"masks/2.png": photo(2, 32, 48)}, {}, "swapped"),
        ({"masks/2.png": smoothed()}, {}, "smoothed"),
        ({"day/7.png": photo(7), "masks/7.jpg": COLOURS(scene(7))}, {}, "JPEG"),
        ({"day/in/2.png": 0}, {"source_masks": "day/in"}, "inside day"),
        ({}, {"ignore_index": (0, 1, 255)}, "1 class"),
        ({}, {"ignore_colour": ("123456",)}, "No mask has"),
        ({}, {"source_masks": None}, "--source-masks"),
        ({}, {"target_test": "day"}, "go together"),
        (
            {"test/1.png": photo(1), "truth/1.png": COLOURS(scene(1))},
            {"target_test": "test", "target_test_masks": "truth"},
            "in the same way",
        ),
    ],
)
def test_a_mistake_in_the_masks_is_named(files, settings, message):
    write_source()
    write_images(".", files)
    with pytest.raises(UserError, match=message):
        load(**settings)


@pytest.mark.parametrize(
    ("size", "of_image", "of_mask", "is_said"),
    [((16, 24), 3, 1, True), ((16, 16), 6, 1, True), ((16, 24), 3, 3, False), ((16, 24), 6, 1, False)],
)
def test_a_turn_that_the_sizes_cannot_settle_is_pointed_out(size, of_image, of_mask, is_said, capsys):
    write_source()
    mask = NUMBERS(scene(2, *size).T if of_image > 4 else scene(2, *size))
    for folder, picture, orientation in [("day", Image.fromarray(photo(2, *size)), of_image), ("masks", mask, of_mask)]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture.save(f"{folder}/2.png", exif=exif)
    for _ in ("read", "from the cache"):
        load()
        assert ("another EXIF orientation than their masks: 2.png" in capsys.readouterr().err) == is_said


def test_images_of_the_source_are_not_scored(capsys):
    write_source()
    assert load(target_test="day", target_test_masks="masks").test is None
    assert "4 image(s) of day are not scored" in capsys.readouterr().out


def test_tone_curves_bring_the_target_to_the_source_and_can_be_undone():
    levels = np.random.default_rng(0).beta([2, 3, 4], 3, (4, 32, 48, 3))
    write_source()
    write_images("day", {f"{number}.png": (255 * each).astype(np.uint8) for number, each in enumerate(levels)})
    write_images("dusk", {f"{number}.png": (150 * each**1.5).astype(np.uint8) for number, each in enumerate(levels)})
    data = load(target="dusk", image_size=32)
    day, dusk = (torch.tensor(each.images[:]) / 127.5 - 1 for each in (data.source, data.target))
    tones = ToneCurves(data.tone_curves(0.99))
    assert (tones(dusk) - day).abs().mean() < 0.02 < 0.5 < (dusk - day).abs().mean()
    torch.testing.assert_close(tones(tones.undo(day)), day, atol=1e-4, rtol=0)
    same = ToneCurves(load(target="day", image_size=32).tone_curves(0.6))
    assert (same(day) - day).abs().mean() < 0.002


def test_the_likeliest_of_many_classes_are_those_of_the_resized_logits():
    logits = torch.randn(2, 21, 5, 7, generator=torch.Generator().manual_seed(0))
    assert torch.equal(likeliest_classes(logits, (11, 9)), F.interpolate(logits, (11, 9), mode="bilinear").argmax(1))


def plain_crops(cfg, stream, step, batch_size, *arrays):
    rows = plain.order(cfg.seed, stream, step, 0, len(arrays[0]), batch_size)
    room = np.array(arrays[0].shape[2:]) - 32 + 1
    corners = plain.rng(cfg.seed, stream, step, 0, "crop").integers(room, size=(batch_size, 2))
    flips = plain.rng(cfg.seed, stream, step, 0, "flip").random(batch_size) < 0.5
    for array in arrays:
        crops = []
        for row, (top, left), is_flipped in zip(rows, corners, flips, strict=True):
            crop = torch.tensor(array[row, :, top : top + 32, left : left + 32])
            crops.append(crop.flip(2) if is_flipped else crop)
        yield torch.stack(crops)


@pytest.mark.parametrize("method", ["entropy", "outputs", "source-only"])
def test_an_accumulated_run_makes_the_updates_of_a_plain_loop(method, float64, monkeypatch):
    monkeypatch.setattr(script, "SURE", 0.4)  # which an untrained network reaches here and there
    write_domains()
    flags = f"{FLAGS} --method {method} --image-size 34 --source-image-size 40 --source-batch-size 4 --steps 3"
    flags += " --adversarial-weight 2 --lr-schedule constant --eval-every 0"
    train(script, f"{flags} --accumulation-steps 2 --output-dir run")

    cfg = parse_settings(script.Settings, script.PRESETS, flags.split())
    data = load_segmentation(cfg)
    torch.manual_seed(cfg.seed)
    T = Segmenter(
        data.classes, width=4, tone_curves=[] if method == "source-only" else data.tone_curves(cfg.match_tones)
    )
    D = MapDiscriminator(3)
    t_learner, d_learner = plain.Learner(T, cfg.lr, (0.9, 0.999), []), plain.Learner(D, cfg.d_lr, (0.5, 0.999), [])
    weights = torch.tensor(data.shares**-0.5 / np.sum(data.shares**0.5))

    def judged(images, label):
        p = T(images).softmax(1)
        logits = D(p if method == "outputs" else torch.special.entr(p))
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    for step, row in enumerate(metrics("run"), 1):
        source, labels = plain_crops(cfg, "source", step, 4, data.source.images, data.source_labels.images)
        (target,) = plain_crops(cfg, "target", step, 2, data.target.images)
        source, target, labels = T.tones.undo(source / 127.5 - 1), target / 127.5 - 1, labels[:, 0].long()
        loss = F.cross_entropy(T(source), labels, weights, ignore_index=255, reduction="sum") / (labels != 255).sum()
        expected = {}
        if method != "source-only":
            expected = plain.prefixed(
                "train/d_", d_learner.update((judged(source, 1) + judged(target, 0)) / 2, step / 20)
            )
            loss = loss + 2 * np.tanh(5 * step / 3) * judged(target, 1)
        if method != "source-only" and step > 1:
            patches, true = plain_crops(cfg, "patches", step, 2, data.source.images, data.source_labels.images)
            is_patch = (torch.arange(32) < 16).expand(32, 32)
            is_patch = is_patch.T if step == 2 else is_patch
            confidence, guess = T(target).detach().softmax(1).max(1)
            assert 0 < (confidence > 0.4).double().mean() < 1
            log_p = T(torch.where(is_patch, T.tones.undo(patches / 127.5 - 1), target)).log_softmax(1)
            true = true[:, 0].long()
            on_patch = F.nll_loss(log_p, true, weights, ignore_index=255, reduction="none")
            on_target = F.nll_loss(log_p, guess, reduction="none") * (confidence > 0.4)
            loss = loss + torch.where(is_patch, on_patch, on_target).mean()
        expected |= plain.prefixed("train/task_", t_learner.update(loss, step / 20))
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-9)
    assert step == 3 and difference(exported("run"), plain.weights(T)) < 1e-9


@pytest.mark.parametrize(
    ("form", "mode"), [("gaps", "L"), ("palette", "P"), ("colours", "RGB"), ("layer", "RGBA"), ("16 bits", "I;16")]
)
def test_predicted_masks_are_written_like_the_sources_and_give_the_logged_scores(form, mode):
    save, _, settings, classes, _ = FORMS[form]
    write_domains(save)
    ignoring = "--ignore-colour e0e0c0" if settings else ""
    train(script, f"{FLAGS} {ignoring} --steps 4 --lr 0.3 --output-dir run")
    predict.main("run", "test", output_dir=Path("predicted"))

    both, either = np.zeros(3), np.zeros(3)
    for file in Path("truth").iterdir():
        with Image.open(file) as truth, Image.open(Path("predicted", file.name)) as mask:
            assert (mask.size, mask.mode) == (truth.size, mode)
            assert mode != "P" or mask.getpalette()[:9] == truth.getpalette()[:9]
            values = np.atleast_3d(save(np.arange(4)[None]))[0]
            true, found = ([(np.atleast_3d(image) == each).all(2) for each in values] for image in (truth, mask))
        assert np.all(sum(found[:3]) == 1)
        both += [(true[each] & found[each]).sum() for each in range(3)]
        either += [((true[each] | found[each]) & ~true[3]).sum() for each in range(3)]
    row = metrics("run")[-1]
    assert [row[f"eval/target_iou/{name}"] for name in classes] == pytest.approx(both / either) and sum(both > 0) > 1
    assert row["eval/target_miou"] == config("run/export")["score"]["value"] == pytest.approx(np.mean(both / either))
    assert Path("run/samples/target-000004.png").exists()
    with pytest.raises(UserError, match="--output-dir"):
        predict.main("run", "test", output_dir=Path("truth"))
    with pytest.raises(UserError, match="Pass --output-dir FOLDER"):
        predict.main("run", "test", output=Path("mask.png"))


def own_segmenter(num_classes):
    return torch.nn.Conv2d(3, num_classes, 3, padding=1)


def test_a_network_of_ones_own_writes_masks():
    write_domains()
    cfg = parse_settings(script.Settings, args=[*FLAGS.split(), "--steps=1", "--output-dir=run"])
    accelerator = Accelerator(**accelerator_options(cfg))
    run, data, network = Run(cfg, accelerator), load_segmentation(cfg), own_segmenter(3)
    T = Player(network, torch.optim.Adam(network.parameters()), accelerator)
    run.track(**data.training_sets, T=T)
    for step in run.steps():
        with T.turn(step.batch(source=data.source_stream())) as micro_batches:
            for micro in micro_batches:
                with accelerator.accumulate(T.model):
                    T.backward(F.cross_entropy(T(micro.source[0]), micro.source[1], ignore_index=IGNORED))
    run.finish(T)
    predict.main("run", "dusk/4.png", output_dir=Path("predicted"), network=f"{__file__}:own_segmenter")
    expected = network(torch.tensor(data.target.images[:1]) / 127.5 - 1).argmax(1)[0]
    with Image.open("predicted/4.png") as mask:
        assert np.array_equal(mask, expected)


def test_a_source_only_run_needs_no_target_and_another_starts_from_it():
    write_domains()
    alone = FLAGS.replace(FOLDERS, "--source day --source-masks masks")
    with pytest.raises(UserError, match="no --target"):
        train(script, f"{alone} --output-dir refused")
    train(script, f"{alone} --method source-only --steps 1 --output-dir first")
    train(script, f"{FLAGS} --steps 2 --seed 1 --init-from first/export --freeze T.backbone --output-dir second")
    first, second = exported("first"), exported("second")
    assert {key.split(".")[0] for key in first if not torch.equal(first[key], second[key])} == {"decoder"}
