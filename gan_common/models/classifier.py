"""The two players of domain adaptation. Neither takes statistics over a batch, so both domains are treated alike."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from gan_common._internal.messages import UserError
from gan_common.models.backbones import (
    DinoFeatures,
    PooledDinoFeatures,
    PretrainedFeatures,
    ResNetFeatures,
    TimmFeatures,
)
from gan_common.models.parts import Rebuildable, normalisation

Backbone = str
"""One of small, resnet18, resnet50, dinov2-small and dinov2-small-pooled, or timm/ and the name of a timm model."""


class Classifier(Rebuildable):
    """Images in [-1, 1], of any size, to (logits, features).

    Args:
        classes: The names of the classes.
        backbone: Which `Backbone`. A pretrained one has random weights until `load_pretrained` is called.
        image_size: The side that `predict.py` brings images to.
        channels: 1 for grey and 3 for colour.
        width: The number of channels in the first layers of small.
    """

    def __init__(
        self,
        classes: Sequence[str],
        backbone: Backbone = "small",
        image_size: int = 32,
        channels: int = 3,
        width: int = 32,
    ) -> None:
        super().__init__()
        self.backbone = _backbone(backbone, image_size, channels, width)
        self.feature_size = 4 * width if backbone == "small" else 256
        self.neck = nn.Sequential(
            nn.Linear(self.backbone.size, self.feature_size), nn.LayerNorm(self.feature_size), nn.ReLU()
        )
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(self.feature_size, len(classes)))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.neck(self.backbone(images))
        return self.head(features), features

    def load_pretrained(self) -> None:
        """Fetch the backbone's pretrained weights, if it is one that has any."""
        if isinstance(self.backbone, PretrainedFeatures):
            self.backbone.load_pretrained(alternative="train from scratch, with --preset digits or --backbone small")


class ClassifierTop(nn.Module):
    """The layers of a `Classifier` above its backbone: the backbone's features to (logits, features).

    Args:
        classifier: The layers are its own and no copies, so training these trains it.
    """

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.neck, self.head = classifier.neck, classifier.head

    def forward(self, backbone_features: Tensor) -> tuple[Tensor, Tensor]:
        features = self.neck(backbone_features)
        return self.head(features), features


class DomainDiscriminator(nn.Sequential):
    """A vector for each image to one logit: high for a source, low for the target.

    Args:
        inputs: The length of the vector.
        hidden: The width of the two hidden layers.
    """

    def __init__(self, inputs: int, hidden: int = 256) -> None:
        layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
        super().__init__(*layers, nn.Linear(hidden, 1), nn.Flatten(0))


class _SmallFeatures(nn.Sequential):
    def __init__(self, channels: int, width: int) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs, kernel, stride in [
            (channels, width, 5, 2),
            (width, width, 3, 1),
            (width, 2 * width, 3, 2),
            (2 * width, 2 * width, 3, 1),
            (2 * width, 4 * width, 3, 2),
        ]:
            layers += [
                nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
                normalisation("group", outputs),
                nn.ReLU(),
            ]
        super().__init__(*layers, _QuadrantMeans(), nn.Flatten())
        self.size = 4 * width * 2 * 2


class _QuadrantMeans(nn.Module):
    """The same as nn.AdaptiveAvgPool2d(2), whose backward pass CUDA can't run deterministically."""

    def forward(self, features: Tensor) -> Tensor:
        window = [math.ceil(side / 2) for side in features.shape[2:]]
        stride = [max(side // 2, 1) for side in features.shape[2:]]
        return F.avg_pool2d(features, window, stride).expand(-1, -1, 2, 2)  # a side of 1 serves both halves


def _backbone(name: str, image_size: int, channels: int, width: int) -> _SmallFeatures | PretrainedFeatures:
    if name == "small":
        return _SmallFeatures(channels, width)
    if channels > 3:
        raise UserError("A pretrained backbone sees three channels. Use --backbone small, or leave out --channels 4.")
    match name:
        case "resnet18" | "resnet50":
            return ResNetFeatures(name)
        case "dinov2-small":
            return DinoFeatures()
        case "dinov2-small-pooled":
            return PooledDinoFeatures()
    if name.startswith("timm/"):
        return TimmFeatures(name, image_size)
    raise UserError(
        f"There is no backbone called {name!r}. Choose small, resnet18, resnet50, dinov2-small, "
        "dinov2-small-pooled, or one of timm's models, such as timm/convnext_tiny.fb_in22k."
    )
