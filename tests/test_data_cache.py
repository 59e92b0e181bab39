"""Images are decoded once, never served stale, and served the same from memory or from disk."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import train_dcgan
from gan_common import UserError
from gan_common.data import (
    CropSettings,
    cache,
    dataset_stream,
    image_stream,
    load_crops,
    load_images,
    serving,
)
from gan_common.data.sources import arrow
from gan_common.training.layout import Layout
from own_loop import Points, pad
from support import QUIET, TINY, metrics, started, train, write_images
from test_dealing import step_of
from toy import toy

# Says when it decodes, and at image 40 waits for a file to appear.
LOADER = """
import pathlib, time
from gan_common.data import cache, load_images
original = cache.to_pixels
def to_pixels(image, *args, **options):
    if image.getpixel((0, 0)) == 40:
        print("halfway", flush=True)
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
    return original(image, *args, **options)
cache.to_pixels = to_pixels
print("starting", flush=True)
print("sum", load_images("data", 64).images.sum())
"""


@pytest.fixture
def decodes(monkeypatch):
    calls, original = [], cache.to_pixels
    monkeypatch.setattr(cache, "to_pixels", lambda *args, **options: calls.append(1) or original(*args, **options))
    monkeypatch.setenv("GAN_COMMON_CACHE", "cache")
    return calls


def greys(size=4):
    return load_images("data", size).images[:, 0, 0, 0].tolist()


def test_images_are_decoded_once_for_each_preprocessing(decodes):
    write_images("data", {"a.png": 1, "b.png": 2})
    assert greys() == greys() == [1, 2] and len(decodes) == 2
    assert load_images("data", 6).images.shape[-1] == 6 and len(decodes) == 4


def test_changed_data_is_never_served_stale_and_replaces_its_entry(decodes):
    file = write_images("data", {"a.bmp": 1, "b.bmp": 2}) / "a.bmp"
    held, before = load_images("data", 4), file.stat()
    write_images("data", {"a.bmp": 7})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size and greys() == [7, 2]
    file.rename("data/c.bmp")
    assert greys() == [2, 7]
    Path("data/b.bmp").unlink()
    assert greys() == [7]
    assert len(list(Path("cache").rglob("pixels"))) == 1
    assert held.images[:, 0, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["pixels", "index", "entry.json"])
def test_a_damaged_entry_is_rebuilt(name, decodes):
    write_images("data", {"a.png": 1, "b.png": 2})
    greys()
    os.truncate(next(Path("cache").rglob(name)), 20)
    assert greys() == [1, 2]


def write_mixed(kind):
    """Grey images and then colour ones, of several sizes, with a deep one and one that is damaged."""
    rng = np.random.default_rng(0)
    images = {f"{n}.png": rng.integers(0, 256, (9 + n, 30 - n, 3)[: 2 if n < 5 else 3], np.uint8) for n in range(20)}
    folder = write_images("data", images | {"7.png": rng.integers(300, 4000, (12, 12), np.uint16)})
    (folder / "3.png").write_text("damaged")
    table = pa.table({"image": [(folder / name).read_bytes() for name in images], "split": ["test"] + ["train"] * 19})
    if kind == "parquet":
        pq.write_table(table, "data.parquet", row_group_size=7)
    elif kind == "saved":
        datasets.Dataset(table).save_to_disk("data.saved")
    elif kind == "zip":
        shutil.make_archive("data", "zip", folder)
    return "data" if kind == "folder" else f"data.{kind}"


@pytest.mark.parametrize("kind", ["folder", "zip", "parquet", "saved"])
def test_with_no_room_on_the_disk_the_same_images_are_decoded_as_they_are_needed(kind, decodes, monkeypatch, capsys):
    source, usage = write_mixed(kind), shutil.disk_usage(".")._replace(free=20 * 64 * 64 * 2)  # enough for grey
    monkeypatch.setattr(arrow, "ROWS_AT_ONCE", 3)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda path: usage)
        load_images(source, 64)
        decodes.clear()
        lazy = load_images(source, 64)
    assert not decodes and next(Path("cache").rglob("pixels")).stat().st_size == 0
    assert "decoded as they are needed" in capsys.readouterr().out
    stored = load_images(source, 64)  # there is room now
    assert isinstance(stored.images, np.ndarray) and stored.describe() == lazy.describe()
    for key in [slice(None), -1, np.array([[4, 0], [4, 9]]), (slice(2, 9, 3), 0, 5), (3, 1), []]:
        assert np.array_equal(lazy.images[key], stored.images[key])


def test_an_image_that_changes_while_it_is_decoded_on_demand_is_named(monkeypatch):
    monkeypatch.setenv("GAN_COMMON_CACHE_GB", "0")
    images = load_images(write_images("data", {"a.png": 1, "b.png": 2}), 4).images
    write_images("data", {"b.png": 3})
    with pytest.raises(UserError, match="b.png has changed"):
        images[:]


def test_a_run_moves_between_stored_images_and_those_decoded_on_demand(pictures, monkeypatch):
    flags = f"{TINY} {QUIET} --data {pictures} --output-dir"
    train(train_dcgan, f"{flags} stored --steps 4")
    train(train_dcgan, f"{flags} moved --steps 2")
    monkeypatch.setenv("GAN_COMMON_CACHE", "other")
    monkeypatch.setenv("GAN_COMMON_CACHE_GB", "0")
    monkeypatch.setattr(serving, "_MOST_BYTES_IN_RAM", 0)
    train(train_dcgan, f"{flags} moved --steps 4")
    assert next(Path("other").rglob("pixels")).stat().st_size == 0
    stored, moved = (load_file(f"{each}/export/model.safetensors") for each in ("stored", "moved"))
    torch.testing.assert_close(moved, stored, rtol=0, atol=0)


@pytest.mark.parametrize("limit", ["0", "1"])
def test_images_can_keep_their_own_sizes(limit, monkeypatch):
    monkeypatch.setenv("GAN_COMMON_CACHE_GB", limit)
    data = load_crops(write_mixed("folder"), 4, CropSettings(resolution="stored")).training
    assert len(data) == 19 and data.channels == 3
    for number, file in enumerate(data.names):
        if file != "7.png":
            assert np.array_equal(data.images[number].transpose(1, 2, 0), Image.open(f"data/{file}").convert("RGB"))


def test_a_build_survives_a_kill_halfway_and_two_racing_processes_build_it_once():
    write_images("data", {f"{n}.png": n for n in range(80)})
    command = [sys.executable, "-c", LOADER]
    with started(command) as killed:
        assert "halfway\n" in killed.stdout
        with started(command) as first, started(command) as second:
            assert "starting\n" in first.stdout and "starting\n" in second.stdout
            killed.send_signal(signal.SIGKILL)
            killed.wait()
            Path("go").touch()
            output = first.stdout.read() + second.stdout.read()
    assert output.count("halfway") == 1
    assert output.count(f"sum {sum(range(80)) * 64 * 64}") == 2


def test_disk_and_memory_serve_the_same_batches(pictures, monkeypatch):
    data = load_images(pictures, 8)

    def served():
        stream, steps = (
            image_stream(data, flip=True, paired_with=data.labels),
            (step_of(Layout(16, 2, 3, 1), n) for n in (1, 2, 3, 9)),
        )
        return [micro.real for step in steps for _ in range(2) for micro in step.batch(real=stream).micro_batches]

    from_memory = served()
    monkeypatch.setattr(serving, "_MOST_BYTES_IN_RAM", 0)
    torch.testing.assert_close(served(), from_memory, rtol=0, atol=0)


def test_labels_stay_with_their_images():
    data = load_images(write_images("data", {f"{n % 3}/{n}.png": n for n in range(20)}), 4)
    (micro,) = step_of(Layout(32)).batch(real=image_stream(data, paired_with=data.labels)).micro_batches
    images, labels = micro.real
    assert torch.equal(((images[:, 0, 0, 0] + 1) * 127.5).round().long() % 3, labels)


class Pairs:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return np.full((1, 2, 5), index + np.random.rand()), torch.tensor(os.getpid())


def test_an_own_dataset_is_decoded_by_workers_and_can_start_at_any_step():
    def served(steps, workers):
        stream = dataset_stream(Pairs(), workers=workers)
        return [micro.pairs for n in steps for micro in step_of(Layout(4), n).batch(pairs=stream).micro_batches]

    whole, resumed = served([1, 2, 3, 4], workers=2), served([2, 4], workers=0)
    assert all(os.getpid() not in pids for _, pids in whole)
    assert torch.equal(whole[1][0], resumed[0][0]) and torch.equal(whole[3][0], resumed[1][0])
    assert len(torch.cat([images for images, _ in whole]).unique()) == 16


@pytest.mark.parametrize("collate_fn", [None, lambda items: vars(pad(items))])
def test_an_own_dataset_may_have_text_a_collate_function_and_a_sampler(collate_fn):
    sampler = torch.utils.data.WeightedRandomSampler([0] * 5 + [1] * 5, 7)
    stream = dataset_stream(Points(10), workers=0, collate_fn=collate_fn, sampler=sampler)

    def served(*layouts):
        batches = [step_of(layout, 2).batch(item=stream) for layout in layouts]
        columns = zip(
            *(list(micro.item.values())[:2] for batch in batches for micro in batch.micro_batches), strict=True
        )
        return [
            [row.tolist() if torch.is_tensor(row) else row for part in column for row in part] for column in columns
        ]

    values, names = served(Layout(12, 2))
    assert len(values) == len(names) == 12 and len(set(names)) > 1 and min(names) >= "row 5"
    assert served(*(Layout(12, 2, 2, rank, 2) for rank in (0, 1))) == [values, names]
    assert served(Layout(12, 2, is_exact=True)) == [values, names]


@pytest.mark.parametrize(("dataset", "message"), [([], "empty"), (iter([1]), "not map-style")])
def test_datasets_that_cannot_be_served(dataset, message):
    with pytest.raises(UserError, match=message):
        step_of(Layout(4)).batch(real=dataset_stream(dataset, workers=0))


@pytest.mark.parametrize(("seconds", "loading", "warnings"), [(1, 0.1, 0), (1, 0.4, 1), (0.004, 0.3, 0)])
def test_waiting_for_data_is_measured_and_warned_of_once(seconds, loading, warnings, monkeypatch, capsys):
    t, clock = toy(steps=120, log_every=60), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def slow_stream(draw):
        clock[0] += seconds * loading * (draw.step not in loaded)  # a check asks again
        loaded.add(draw.step)
        return torch.zeros(8)

    loaded = set()
    for step in t.run.steps():
        step.batch(real=slow_stream)
        clock[0] += seconds * (1 - loading)
        with t.run.aside():
            clock[0] += 100
    row = metrics("run")[-1]
    assert (row["step"], row["perf/data_wait"], row["perf/images_per_s"]) == pytest.approx((120, loading, 8 / seconds))
    assert capsys.readouterr().err.count("more workers") == warnings
