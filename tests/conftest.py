import json
import os
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import settings

from gan_common import UserError
from gan_common._internal.run_state import RunState, make_current
from gan_common.evaluation import extractors
from gan_common.evaluation.extractors import Extractor
from support import reset_accelerate, write_images, write_random_inception

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep every test, and every process that one starts, away from the user's accounts, caches and launch config."""
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "ACCELERATE_"))]:
        del os.environ[name]
    folders = ("HF_DATASETS_CACHE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    os.environ.update({name: f"{scratch.name}/{name.lower()}" for name in folders})
    os.environ.update(
        TORCH_HOME=os.devnull,  # torch can make no cache there, so it never asks for Inception's weights
        NETRC=f"{scratch.name}/netrc",
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_ERROR_REPORTING="false",
        HF_UPDATE_DOWNLOAD_COUNTS="false",
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.fixture(autouse=True, scope="module")
def _a_cache_for_each_module(tmp_path_factory):
    """Adding an entry measures all the others, and the whole suite makes thousands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAN_COMMON_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_process_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    make_current(RunState())
    torch.set_default_dtype(torch.float32)
    reset_accelerate()


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """40 random colour images in three classes of unequal size, with embeddings. An epoch ends inside a batch."""
    folder = tmp_path_factory.mktemp("pictures")
    pixels = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)
    write_images(folder, {f"{'abbccc'[index % 6]}/{index}.png": image for index, image in enumerate(pixels)})
    rows = [
        {"file_name": f"{'abbccc'[index % 6]}/{index}.png", "vector": [100 + float(each) for each in image[0, :5, 0]]}
        for index, image in enumerate(pixels)
    ]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture
def quick_extractor(monkeypatch):
    """Swaps in a quick extractor, and lists the batches of pixels that it is given. Its Inception needs a file."""
    batches = []

    def features(pixels):
        batches.append(pixels)
        return pixels.float().mean((2, 3))

    def load(name, file, device):
        if name == "inception" and file is None:
            raise UserError("GitHub is out of reach.")
        key = "eval/fid" if name == "inception" else "eval/fd_resnet18"
        return Extractor(name, key, "none", "quick", features, torch.eye(3) / 50)

    monkeypatch.setattr(extractors, "load_extractor", load)
    monkeypatch.setenv("GAN_COMMON_CACHE", "cache")
    return batches


@pytest.fixture(scope="session")
def inception_weights(tmp_path_factory):
    return write_random_inception(tmp_path_factory.mktemp("inception") / "weights.pth")
