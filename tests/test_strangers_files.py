"""We remove only what we can prove that we wrote, and never a result. Each test puts a stranger's file in the way."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import copy_script
from gan_common import UserError
from gan_common.data import load_images
from gan_common.run import load_export
from gan_common.storage.folder import RunFolder
from support import config, metrics, reset_accelerate, write_images
from toy import toy

DIGEST = "0123456789abcdef" * 2


def put(folder, names):
    files = {Path(folder, name): f"my {name}".encode() for name in names.split()}
    for file, content in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return files


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run(steps, *, killed_at=None, score=5, in_step=lambda: None, **settings):
    reset_accelerate()
    t = toy(steps=steps, log_every=1, **settings)
    for batch in t.batches():
        if t.run.step_number == killed_at:
            return
        t.play(t.G, batch, lambda micro: t.G(micro.z).mean())
        t.run.report_score("size", score, better="lower", keep_best=t.G)
        t.run.log({"samples/shade": Image.new("L", (2, 2), score)})
        in_step()
    t.run.finish(t.G)


def test_eviction_and_rebuilding_remove_only_the_caches_own_files(monkeypatch):
    monkeypatch.setenv("GAN_COMMON_CACHE", "disk")
    monkeypatch.setenv("GAN_COMMON_CACHE_GB", "1e-7")  # room for one image
    load_images(write_images("a", {"1.png": 1}), 8)
    (entry,) = (each.parent for each in Path("disk").rglob("pixels"))
    shutil.copytree(entry, "disk/images/my-copy")
    shutil.copytree(entry, "elsewhere")
    Path("disk/images", DIGEST[::-1]).symlink_to(Path("elsewhere").resolve())
    theirs = put("disk/images", f"holiday/beach.jpg holiday.lock {DIGEST}/beach.jpg {DIGEST}/entry.json loose.png")
    theirs |= put(entry, "notes.txt") | everything_in("disk/images/my-copy") | everything_in("elsewhere")
    assert load_images(write_images("a", {"1.png": 2}), 8).images.max() == 2
    load_images(write_images("b", {"1.png": 3}), 8)
    assert [each.name for each in entry.iterdir()] == ["notes.txt"]
    assert everything_in(".").items() >= theirs.items()


def test_continuing_a_run_leaves_every_other_file_in_its_folder():
    run(9, killed_at=3, checkpoint_every=1)
    for copy in ("step-1.safetensors", "step-00000001 copy.safetensors", "step-00000000.safetensors"):
        shutil.copy("run/checkpoints/step-00000001.safetensors", f"run/checkpoints/{copy}")
    theirs = {
        file: content for file, content in everything_in("run/checkpoints").items() if "00000002" not in str(file)
    }
    del theirs[Path("run/checkpoints/step-00000001.safetensors")]
    theirs |= put(
        "run",
        "notes.txt .thesis.partial .drafts.partial/one.txt .evaluations-due-friday downloads/.film.mkv.1.partial "
        "checkpoints/notes.txt samples/mine.png code/mine.py export/notes.txt export/README.md export/README.new.md "
        "export/best/notes.txt export/.next.partial/mine.txt export/best-ideas/config.json export/site/.next/index.js",
    )
    ours = put("run", ".config.json.7.partial checkpoints/.step-00000003.safetensors.7.partial")
    ours |= put("run", "export/best/.next.7.partial/config.json")
    run(9, checkpoint_every=1)
    assert everything_in("run").items() >= theirs.items() and not any(file.exists() for file in ours)
    assert len(list(Path("run/checkpoints").glob("step-0000000[1-9].safetensors"))) == 3
    assert json.loads(Path("run/export/config.json").read_text())["step"] == 9


def test_a_file_that_has_a_name_which_the_run_needs_is_set_aside():
    names = "samples/shade-000003.png checkpoints/step-00000003.safetensors export/model.safetensors export/config.json"
    theirs = {}
    run(3, checkpoint_every=1, in_step=lambda: theirs or theirs.update(put("run", names)))
    for file, content in theirs.items():
        assert (file.parent / "replaced" / file.name).read_bytes() == content != file.read_bytes()
    assert config("run/export")["step"] == 3


def test_no_form_of_the_code_that_ran_is_lost():
    folder, launches = RunFolder(Path("run")), [(b"one", 0), (b"two", 0), (b"three", 5), (b"four", 5)]
    for source, steps_done in launches:
        folder.keep_code({Path("train.py"): source}, steps_done)
    assert set(everything_in("run").values()) == {source for source, _ in launches}


@pytest.mark.parametrize("tidy", ["the folder", "the files", "none were asked for"])
def test_a_stopped_run_whose_checkpoints_are_gone_is_refused_and_left_whole(tidy):
    every = 0 if tidy == "none were asked for" else 2
    run(9, killed_at=4, checkpoint_every=every)
    shutil.rmtree("run/checkpoints")
    if tidy != "the folder":
        Path("run/checkpoints").mkdir()
    put("run/export/best", "notes.txt")
    before = everything_in("run")
    with pytest.raises(UserError, match="(?s)reached step 3.*--init-from run/export/best"):
        run(9, checkpoint_every=every)
    assert everything_in("run") == before


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again_and_keeps_its_results():
    run(9, killed_at=3, score=1)
    put("run/export/best", "notes.txt")
    best, before = everything_in("run/export/best"), everything_in("run/samples")
    rows = Path("run/metrics.jsonl").read_bytes()
    run(4, score=2)
    assert everything_in("run/export/best") == best and [row["eval/size"] for row in metrics("run")] == [2] * 4
    assert Path("run/replaced/metrics.jsonl").read_bytes() == rows
    assert set(everything_in("run/samples").values()) >= set(before.values())


def test_looking_for_an_export_moves_nothing():
    theirs = put("site", ".next/config.json .next/index.js config.json")
    with pytest.raises(UserError):
        load_export("site")
    assert everything_in("site") == theirs


def test_rows_far_past_the_newest_checkpoint_are_kept():
    run(9, killed_at=7, checkpoint_every=2)
    rows = Path("run/metrics.jsonl").read_bytes()
    for step in (4, 6):
        Path(f"run/checkpoints/step-0000000{step}.safetensors").unlink()
    run(9, killed_at=4, checkpoint_every=2)
    run(9, checkpoint_every=2)  # after a plain kill, there is nothing to keep
    assert everything_in("run/replaced") == {Path("run/replaced/metrics.jsonl"): rows}
    assert [row["step"] for row in metrics("run")] == list(range(1, 10))


def test_copying_a_script_replaces_nothing():
    theirs = put("mine", "train_minimal.py")
    with pytest.raises(UserError, match="Give another path"):
        copy_script.main("train_minimal", Path("mine"))
    assert everything_in("mine") == theirs
