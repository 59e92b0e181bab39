"""The networks whose features are compared, and which of them --fid-features stands for.

Their weights are loaded as tensors alone, never as pickled code.
"""

import hashlib
import io
import math
import os
import pickle
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.display import waiting
from gan_common._internal.files import WriteError, cache_folder, refuse_a_failed_download
from gan_common._internal.messages import UserError, first_line, is_speaker, warn
from gan_common._internal.precision import without_tf32
from gan_common._internal.processes import from_all, require_agreement, wait_patiently
from gan_common.models.backbones import DinoFeatures, ResNetFeatures

_RESNET_SMALLEST_INPUT = 64
_DINO_PATCH, _DINO_FEWEST_PATCHES, _DINO_MOST_PATCHES = 14, 5, 16  # along the shorter side
_SECONDS_OF_SILENCE = 30  # after which a download is given up
_INCEPTION_ROWS_ON_A_CPU = 4  # whose activations stay in its cache


@dataclass(frozen=True)
class Extractor:
    name: str  # as --fid-features has it
    key: str  # what its score is logged as
    resizing: str
    weights: str  # a digest
    features: Callable[[Tensor], Tensor]  # uint8, N x 3 x H x W, to float32, N x D
    head: Tensor | None  # classes x D, on the CPU: to logits without their bias, as the Inception Score has it

    @property
    def title(self) -> str:
        return "FID" if self.name == "inception" else f"the Frechet distance in {self.name}'s features"

    def __call__(self, pixels: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast(pixels.device.type, enabled=False), without_tf32():
            return self.features(pixels[:, :3].expand(-1, 3, -1, -1))  # a fourth channel is not scored


def load_extractor(name: str, inception_weights: str | None, device: torch.device) -> Extractor:
    # One run downloads while any others wait. Building a network draws from the global generator.
    with waiting(f"Loading {name}"), ExitStack() as stack, torch.random.fork_rng(devices=[]):
        with suppress(WriteError, OSError):  # the weights have caches of their own, so ours may be read-only
            stack.enter_context(FileLock(cache_folder("features") / "download.lock"))
        if name == "inception":
            return _inception(inception_weights, device)
        return _dinov2(device) if name == "dinov2" else _resnet18(device)


def _inception(file: str | None, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    remedy = f"Download {URL_INCEPTION_V3} and pass it as --inception-weights FILE."
    cached = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
    if file is None and os.path.exists(cached):  # noqa: PTH110 (Path.exists raises if the folder can't be read)
        file = str(cached)
    source = file or "GitHub"
    if file is not None:
        refuse_a_failed_download(Path(file).expanduser())
    try:
        if file is None:
            weights = _download(URL_INCEPTION_V3, cached)
        elif file.endswith(".safetensors"):
            weights = load_file(Path(file).expanduser())
        else:
            weights = torch.load(Path(file).expanduser(), map_location="cpu", weights_only=True)
        # torch-fidelity unpickles whatever file it is given, so it gets one that we wrote from the tensors.
        tensors_only = io.BytesIO()
        torch.save({str(key): tensor.detach() for key, tensor in weights.items()}, tensors_only)
        tensors_only.seek(0)
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], tensors_only).to(device)
    except pickle.UnpicklingError as error:
        raise UserError(f"{source} is not a file of plain tensors, so it was not loaded. {remedy}") from error
    except Exception as error:  # downloading and parsing raise many kinds
        raise UserError(f"Can't load Inception's weights from {source} ({first_line(error)}). {remedy}") from error
    resizing = "bilinear to 299 px, as in TensorFlow 1"
    head = network.fc.weight.detach().float().cpu()

    def features(pixels: Tensor) -> Tensor:
        pieces = pixels.split(_INCEPTION_ROWS_ON_A_CPU) if device.type == "cpu" else [pixels]
        return torch.cat([network(piece)[0] for piece in pieces])

    return Extractor("inception", "eval/fid", resizing, _digest(network), features, head)


def _download(url: str, new_file: Path) -> dict[str, Tensor]:
    """Into torch's cache, as torch-fidelity does. torch alone would wait for ever, and keep a broken download."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SECONDS_OF_SILENCE)
    try:
        return torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        new_file.unlink(missing_ok=True)
        raise OSError("the download was cut short, or is a proxy's page. It has been deleted") from error
    finally:
        socket.setdefaulttimeout(timeout)


def _resnet18(device: torch.device) -> Extractor:
    network = ResNetFeatures("resnet18")
    head = network.load_pretrained(alternative="train unscored with --eval-every 0")
    network.to(device, torch.float32)

    def features(pixels: Tensor) -> Tensor:
        images = pixels.float() / 127.5 - 1
        if (shorter := min(images.shape[2:])) < _RESNET_SMALLEST_INPUT:
            size = [round(side * _RESNET_SMALLEST_INPUT / shorter) for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        # On MPS, BatchNorm is wrong on channels-last tensors (pytorch/pytorch#175189), which decoded images may be.
        memory_format = torch.contiguous_format if images.is_mps else torch.channels_last
        return network(images.contiguous(memory_format=memory_format))

    resizing = f"bilinear to {_RESNET_SMALLEST_INPUT} px if smaller"
    return Extractor("resnet18", "eval/fd_resnet18", resizing, _digest(network), features, head)


def _dinov2(device: torch.device) -> Extractor:
    network = DinoFeatures()
    network.load_pretrained(alternative="train unscored with --eval-every 0")
    network.to(device, torch.float32)

    def features(pixels: Tensor) -> Tensor:
        shorter = min(pixels.shape[2:])
        patches = min(max(math.ceil(shorter / _DINO_PATCH), _DINO_FEWEST_PATCHES), _DINO_MOST_PATCHES)
        size = [_DINO_PATCH * round(patches * side / shorter) for side in pixels.shape[2:]]
        images = F.interpolate(pixels.float() / 127.5 - 1, size, mode="bicubic", antialias=True)
        return network(images.clamp(-1, 1))

    resizing = "bicubic to the next multiple of 14 px, from 70 to 224"
    return Extractor("dinov2", "eval/fd_dinov2_small", resizing, _digest(network), features, head=None)


def _digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def main_extractor(
    asked: str,
    file: str | None,
    device: torch.device,
    earlier: str | None = None,
    *,
    trains_against_resnet: bool = False,
) -> Extractor:
    """The one whose distance compares runs and chooses the best model. Which it is never depends on the machine.

    `asked` is --fid-features, `file` has Inception's weights, and `earlier` is the extractor of the run's first score.
    """
    name = (earlier or ("dinov2" if trains_against_resnet else "resnet18")) if asked == "auto" else asked
    if trains_against_resnet and name == "resnet18":
        warn(
            "This run trains against ResNet-18, whose distance will flatter it. --fid-features dinov2 is independent.",
            once=True,
        )
    return fetch_extractor(name, file, device)


def inception_if_available(file: str | None, device: torch.device) -> Extractor | None:
    try:
        return fetch_extractor("inception", file, device)
    except UserError as error:
        warn(f"There will be no FID. {error}", once=True)
        return None


def refuse_unused_weights(asked: str, inception_weights: str | None) -> None:
    if inception_weights and asked not in ("auto", "inception"):
        raise UserError(f"--inception-weights is of no use with --fid-features {asked}. Leave one of them out.")


def fetch_extractor(name: str, file: str | None, device: torch.device) -> Extractor:
    """Every process calls it, and all get the same extractor or the same error.

    One process on each machine goes first. The others then find the weights in the machine's cache, or hear of the
    failure without waiting for their own.
    """
    for is_my_turn in (is_speaker(), not is_speaker()):
        problem = None
        try:
            if is_my_turn:
                extractor = load_extractor(name, file, device)
        except UserError as error:
            problem = str(error)
        wait_patiently()
        if problem := next(filter(None, from_all(problem)), None):
            raise UserError(problem)
    require_agreement({name: {"weights": extractor.weights}})
    return extractor
