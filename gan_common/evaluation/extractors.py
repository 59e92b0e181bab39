"""The networks whose features are compared. Their weights are loaded as tensors alone, never as pickled code."""

import hashlib
import io
import pickle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from gan_common.files import WriteError, cache_folder, refuse_a_failed_download
from gan_common.messages import UserError, first_line
from gan_common.models.pretrained import ResNetFeatures

_RESNET_SMALLEST_INPUT = 64


@dataclass(frozen=True)
class Extractor:
    name: str  # as --fid-features has it
    key: str  # what its score is logged as
    resizing: str
    weights: str  # a digest
    features: Callable[[Tensor], Tensor]  # uint8, N x 3 x H x W, to float32, N x D
    head: Tensor  # classes x D, on the CPU: from features to logits without their bias, as the Inception Score has it

    @property
    def title(self) -> str:
        return "FID" if self.name == "inception" else f"the Frechet distance in {self.name}'s features"

    def protocol(self, generated: int, real: int) -> dict[str, Any]:
        """What two scores must have in common to be compared."""
        return {
            "extractor": self.name,
            "extractor_weights": self.weights,
            "resizing": self.resizing,
            "generated_samples": generated,
            "real_samples": real,
        }

    def __call__(self, pixels: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast(pixels.device.type, enabled=False):
            return self.features(pixels.expand(-1, 3, -1, -1))


def extractor_name(asked: str, inception_weights: str | None, earlier: str | None, device: torch.device) -> str:
    """What --fid-features stands for. `earlier` is the extractor that the run has used so far."""
    if inception_weights and asked == "resnet18":
        raise UserError("--inception-weights is of no use with --fid-features resnet18. Leave one of them out.")
    if asked != "auto":
        return asked
    return "inception" if inception_weights else earlier or ("resnet18" if device.type == "cpu" else "inception")


def load_extractor(name: str, inception_weights: str | None, device: torch.device) -> Extractor:
    # One process downloads while the others wait. Building a network draws from the global generator.
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        with suppress(WriteError, OSError):  # the weights have caches of their own, so ours may be read-only
            stack.enter_context(FileLock(cache_folder("features") / "download.lock"))
        return _inception(inception_weights, device) if name == "inception" else _resnet18(device)


def _inception(file: str | None, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    remedy = f"Download {URL_INCEPTION_V3} and pass it as --inception-weights FILE, or use --fid-features resnet18."
    if file is not None:
        refuse_a_failed_download(Path(file).expanduser())
    try:
        if file is None:
            weights = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)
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
        raise UserError(f"{file} is not a file of plain tensors, so it was not loaded.\n{remedy}") from error
    except Exception as error:  # downloading and parsing raise many kinds
        raise UserError(
            f"Can't load Inception's weights from {file or 'GitHub'}: {first_line(error)}\n{remedy}"
        ) from error
    resizing = "bilinear to 299 px, as in TensorFlow 1"
    head = network.fc.weight.detach().float().cpu()
    return Extractor("inception", "eval/fid", resizing, _digest(network), lambda pixels: network(pixels)[0], head)


def _resnet18(device: torch.device) -> Extractor:
    network = ResNetFeatures("resnet18")
    head = network.load_pretrained(alternative="train unscored with --eval-every 0")
    network.to(device, torch.float32)

    def features(pixels: Tensor) -> Tensor:
        images = pixels.float() / 127.5 - 1
        if (shorter := min(images.shape[2:])) < _RESNET_SMALLEST_INPUT:
            size = [round(side * _RESNET_SMALLEST_INPUT / shorter) for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        return network(images.contiguous(memory_format=torch.channels_last))

    resizing = f"bilinear to {_RESNET_SMALLEST_INPUT} px if smaller"
    return Extractor("resnet18", "eval/fd_resnet18", resizing, _digest(network), features, head)


def _digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
