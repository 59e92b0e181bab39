"""A run that was stopped, or is still going, gives the model that an export at its last checkpoint would."""

import shutil
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from gan_common import UserError
from gan_common.run import load_export
from gan_common.run.loop import hooks
from gan_common.storage.export import EXPORT_FILES, has_export, replace_export
from gan_common.trained import SampleSettings, ScoreSettings, TrainedModel, score, write_samples
from script_cases import SCRIPTS, small_extractor, train_case
from support import assert_identical, config, metrics, reset_accelerate


@pytest.mark.parametrize("case", ["cgan", "cyclegan", "adaptation", "segmentation"])
def test_the_last_checkpoint_holds_what_the_run_exports(case, pictures, capsys):
    train_case(SCRIPTS[case], "run", pictures, "--steps 2")
    Path("run/export").rename("export")
    capsys.readouterr()
    for export in (each.parent for each in Path("export").rglob("config.json")):
        model = TrainedModel.from_pretrained("run" / export)
        assert_identical(model.network.state_dict(), load_export(export).state_dict())
        assert model.config == config(export)
    assert capsys.readouterr().out == ""  # predict.py prints its CSV there


def test_a_run_that_is_going_is_used_from_its_newest_whole_checkpoint(pictures, capsys):
    train_case(SCRIPTS["dcgan"], "run", pictures, "--steps 1")
    hooks.append(Mock(on_checkpoint=lambda step, folder: shutil.copytree(folder, f"at-{step}")))
    try:
        train_case(SCRIPTS["dcgan"], "run", pictures, "--steps 3 --checkpoint-every 1")
    finally:
        hooks.pop()
    places = ["at-3", "at-3/export", "at-3/checkpoints/step-00000002.safetensors"]
    assert [TrainedModel(each).config["step"] for each in places] == [3, 1, 2]
    assert "Using the checkpoint of step 3" in capsys.readouterr().err
    for run in ("at-3", "run"):  # one folder takes both, since they are one model
        assert len(write_samples(TrainedModel(run), SampleSettings(count=2))) == 2
    TrainedModel("at-3").save_pretrained("saved")
    assert_identical(load_export("saved").state_dict(), load_export("run").state_dict())

    Path("at-3/checkpoints/step-00000003.safetensors").write_text("cut short")
    assert TrainedModel("at-3").config["step"] == 2 and "damaged" in capsys.readouterr().err
    shutil.rmtree("at-3/export")
    with pytest.raises(UserError, match="no model called best yet"):
        TrainedModel("at-3/export/best")
    shutil.rmtree("at-3/checkpoints")
    with pytest.raises(UserError, match="no checkpoint or export yet"):
        TrainedModel("at-3")


def test_looking_at_an_export_while_the_run_replaces_it_loses_nothing(monkeypatch):
    folder, replace = Path("export"), Path.replace

    def move_and_look(path, target):
        replace(path, target)
        with patch.object(Path, "replace", replace):
            has_export(folder)

    monkeypatch.setattr(Path, "replace", move_and_look)
    for content in (b"old", b"new"):
        replace_export(folder, dict.fromkeys(EXPORT_FILES, content))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == dict.fromkeys(EXPORT_FILES, b"new")


def test_a_stopped_run_gets_the_score_that_it_logged(pictures, monkeypatch):
    train_case(SCRIPTS["dcgan"], "run", pictures, "--steps 2 --fid-features resnet18", extractor=small_extractor)
    shutil.rmtree("run/export")
    monkeypatch.setattr("gan_common.evaluation.extractors.load_extractor", small_extractor)
    reset_accelerate()
    result = score("run", ScoreSettings(fid_features="resnet18"))
    for key in ("fd_resnet18", "nearest_distance", "nearest_distance_held_out", "too_near"):
        assert result[key] == metrics("run")[-1][f"eval/{key}"]
