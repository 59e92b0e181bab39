"""A frozen ImageNet network whose inner feature maps other networks and losses are built on."""

import hashlib

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from gan_common.models.pretrained import ResNetFeatures


class ResNetStages(nn.Module):
    """The first three stages of an ImageNet ResNet-18, frozen. Making it fetches the weights from the Hub.

    Call it with grey or colour images in [-1, 1]. It gives three feature maps, at 1/4, 1/8 and 1/16 of their size.
    It has no parameters and an empty `state_dict`, so a network that holds it neither trains it nor saves it.

    Args:
        alternative: What a user could do if the weights can't be fetched, to end that error's message.
    """

    CHANNELS = (64, 128, 256)
    """Of the three feature maps."""

    mean: Tensor
    std: Tensor

    def __init__(self, alternative: str = "train without it") -> None:
        super().__init__()
        # On the CPU even while sizes are checked on the meta device, so that missing weights are the first complaint.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            pretrained = ResNetFeatures("resnet18")
            pretrained.load_pretrained(alternative)
        resnet = pretrained.resnet
        self.digest = _digest(resnet)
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
        features, maps = self.stem(((images + 1) / 2 - self.mean) / self.std), []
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


def _digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in network.parameters():
        digest.update(weight.detach().float().numpy().tobytes())
    return digest.hexdigest()[:16]
