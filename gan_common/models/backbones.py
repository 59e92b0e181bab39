"""Pretrained networks: ImageNet ResNets, DINOv2 and timm's models. Their weights come from the Hub as safetensors."""

import hashlib
import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from gan_common._internal.messages import UserError, first_line

# Of the models that we download without being given their ids. A newer one would change scores, and stop resumed runs.
REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def fetch_weights(repository: str, alternative: str) -> str:
    """The path of a Hub model's model.safetensors. `alternative` is what a user could do without it."""
    from huggingface_hub import hf_hub_download

    revision = REVISIONS.get(repository)
    try:  # the cache comes first, so that a machine with no network never waits
        return cached_weights(repository) or hf_hub_download(repository, "model.safetensors", revision=revision)
    except Exception as error:  # the Hub's client raises many kinds
        command = f"hf download {repository} model.safetensors" + (f" --revision {revision}" if revision else "")
        raise UserError(
            f"Can't fetch {repository} from the Hugging Face Hub: {first_line(error)}\n"
            f"Run `{command}` where there is a network and copy that cache (HF_HOME) here, or {alternative}."
        ) from error


def cached_weights(repository: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(repository, "model.safetensors", revision=REVISIONS.get(repository))
    return file if isinstance(file, str) else None


class _LinearOnTokens(nn.Linear):
    """A CPU computes it as a 1 x 1 convolution. On AMD's, torch's library for those is twice as fast as its BLAS."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.ndim != 3:
            return super().forward(input)
        maps = torch.conv2d(input[:, :, None].permute(0, 3, 1, 2), self.weight[:, :, None, None], self.bias)
        return maps.permute(0, 2, 3, 1).squeeze(2)


class PretrainedFeatures(nn.Module):
    """Grey or colour images in [-1, 1] to `size` features. Always in eval mode, so BatchNorm keeps its statistics."""

    mean: Tensor
    std: Tensor
    network: Any

    def __init__(
        self,
        network: nn.Module,
        size: int,
        mean: Sequence[float] = _IMAGENET_MEAN,
        std: Sequence[float] = _IMAGENET_STD,
        name: str = "network",
    ) -> None:
        """`name` starts the keys of the network's weights."""
        super().__init__()
        self.size, self._attribute = size, name
        self.add_module(name, network)
        for layer in network.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = _LinearOnTokens
        for key, values in {"mean": mean, "std": std}.items():
            self.register_buffer(key, torch.tensor(values).view(3, 1, 1), persistent=False)
        self.train()

    def train(self, mode: bool = True) -> "PretrainedFeatures":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.get_submodule(self._attribute)(((images + 1) / 2 - self.mean) / self.std)

    def load_pretrained(self, alternative: str) -> Tensor | None:
        raise NotImplementedError


class DinoFeatures(PretrainedFeatures):
    """The class token of DINOv2's small vision transformer (Oquab et al. 2023)."""

    REPOSITORY = "facebook/dinov2-small"

    def __init__(self) -> None:
        import transformers

        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        network: Any = transformers.Dinov2Model(config)
        network.embeddings.mask_token.requires_grad_(False)  # nothing is masked
        # They are resized by bicubic interpolation, whose backward pass CUDA can't run deterministically.
        network.embeddings.position_embeddings.requires_grad_(False)
        super().__init__(network, config.hidden_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)[:, 0]

    def tokens(self, images: Tensor) -> Tensor:
        """The class token, and then one for each patch."""
        if min(images.shape[2:]) < 14:
            raise UserError("dinov2-small sees patches of 14 px. Use an image size that is a multiple of 14.")
        return super().forward(images).last_hidden_state  # type: ignore[attr-defined]

    def load_pretrained(self, alternative: str) -> None:
        from transformers import Dinov2Model

        weights = load_file(fetch_weights(self.REPOSITORY, alternative))
        with redirect_stderr(io.StringIO()):  # its progress bar
            # from_pretrained translates the file's keys, where a release of transformers has renamed them.
            pretrained = Dinov2Model.from_pretrained(None, config=self.network.config, state_dict=weights)
        self.network.load_state_dict(pretrained.state_dict())


class PooledDinoFeatures(DinoFeatures):
    """The class token beside the mean of the patches' tokens, each scaled to a mean square of 1."""

    def __init__(self) -> None:
        super().__init__()
        self.size *= 2

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.tokens(images)
        halves = torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
        return (halves * halves.square().mean(2, keepdim=True).rsqrt()).flatten(1)


class TimmFeatures(PretrainedFeatures):
    """The pooled features of the model that timm publishes as `repository`, such as timm/convnext_tiny.fb_in22k."""

    def __init__(self, repository: str, image_size: int) -> None:
        try:
            import timm
        except ImportError as error:
            raise UserError(
                f"The backbone {repository} needs timm. In the repository, run: pip install '.[backbones]'"
            ) from error
        name = repository.removeprefix("timm/")
        if name not in timm.list_pretrained():
            similar = ", ".join(f"timm/{other}" for other in timm.list_pretrained(f"{name.partition('.')[0]}*")[:5])
            advice = f"Did you mean one of {similar}?" if similar else "timm.list_pretrained() lists the names."
            raise UserError(f"timm has no pretrained model called {name!r}. {advice}")
        config: Any = timm.get_pretrained_cfg(name)
        options: dict[str, Any] = {"num_classes": 0} | ({"img_size": image_size} if config.fixed_input_size else {})
        network: Any = timm.create_model(name, **options)
        super().__init__(network, network.head_hidden_size, config.mean, config.std)
        self._name, self._options = name, options

    def forward(self, images: Tensor) -> Tensor:
        if (size := self._options.get("img_size")) and images.shape[2:] != (size, size):
            raise UserError(f"timm/{self._name} takes one image size, {size} px here. Leave out --source-image-sizes.")
        return super().forward(images)

    def load_pretrained(self, alternative: str) -> None:
        import timm

        file = fetch_weights(f"timm/{self._name}", alternative)  # left to itself, timm would fall back on a pickle
        pretrained = timm.create_model(self._name, True, pretrained_cfg_overlay={"file": file}, **self._options)
        self.network.load_state_dict(pretrained.state_dict())


class ResNetFeatures(PretrainedFeatures):
    """The pooled features of one of torchvision's ResNets, with timm's weights."""

    resnet: Any

    def __init__(self, name: str) -> None:
        import torchvision

        resnet = torchvision.models.get_model(name)
        size, resnet.fc = resnet.fc.in_features, nn.Identity()
        super().__init__(resnet, size, name="resnet")
        self._repository = f"timm/{name}.a1_in1k"

    def load_pretrained(self, alternative: str) -> Tensor:
        """Returns the matrix that would turn the features into ImageNet's logits."""
        weights = load_file(fetch_weights(self._repository, alternative))
        self.resnet.load_state_dict({key: weight for key, weight in weights.items() if not key.startswith("fc.")})
        return weights["fc.weight"]


class ResNetStages(nn.Module):
    """The first three stages of an ImageNet ResNet-18, frozen. Making it fetches the weights from the Hub.

    Call it with grey or colour images in [-1, 1]. It gives three feature maps, at 1/4, 1/8 and 1/16 of their size.
    It has no parameters and an empty `state_dict`, so a network that holds it neither trains it nor saves it.
    It does not see a fourth channel.

    Args:
        alternative: What a user could do if the weights can't be fetched, to end that error's message.
    """

    CHANNELS = (64, 128, 256)
    """The number of channels in each of the three feature maps."""

    mean: Tensor
    std: Tensor

    def __init__(self, alternative: str = "train without it") -> None:
        super().__init__()
        # On the CPU even while sizes are checked on the meta device, so that missing weights are the first complaint.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            pretrained = ResNetFeatures("resnet18")
            pretrained.load_pretrained(alternative)
        resnet = pretrained.resnet
        self.digest = weights_digest(resnet)[:16]
        """Identifies the weights, for `Run.pin_backbone`."""
        self.stem = nn.Sequential(fuse_conv_bn_eval(resnet.conv1, resnet.bn1), resnet.relu, resnet.maxpool)
        self.stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3])
        for stage in self.stages.children():
            for block in stage.children():
                _fold_batch_norms(block)
        for layer in self.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                delattr(layer, name)
                layer.register_buffer(name, weight.detach(), persistent=False)
        self.register_buffer("mean", pretrained.mean, persistent=False)
        self.register_buffer("std", pretrained.std, persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        features, maps = self.stem(((images[:, :3] + 1) / 2 - self.mean) / self.std), []
        for stage in self.stages:
            features = stage(features)
            maps.append(features)
        return maps


def _fold_batch_norms(block: nn.Module) -> None:
    """Frozen BatchNorm is a scale and a shift, which the convolution before it can apply for nothing."""
    pairs = [("conv1", "bn1"), ("conv2", "bn2")]
    if getattr(block, "downsample", None) is not None:
        pairs.append(("downsample.0", "downsample.1"))
    for convolution, norm in pairs:
        layers = block.get_submodule(convolution), block.get_submodule(norm)
        block.set_submodule(convolution, fuse_conv_bn_eval(*layers))  # type: ignore[type-var,arg-type]
        block.set_submodule(norm, nn.Identity())


def weights_digest(network: nn.Module) -> str:
    """Runs and exports store it, so it must never change."""
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.detach().float().numpy().tobytes())
    return digest.hexdigest()
