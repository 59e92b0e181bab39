"""Networks in plain PyTorch. They know nothing of runs or processes."""

from gan_common.models.build import NetworkSettings, build_networks
from gan_common.models.classifier import Backbone, Classifier, DomainDiscriminator
from gan_common.models.dcgan import DCGANDiscriminator, DCGANGenerator
from gan_common.models.r3gan import R3GANDiscriminator, R3GANGenerator
from gan_common.models.sngan import SNGANDiscriminator, SNGANGenerator

__all__ = [
    "Backbone",
    "Classifier",
    "DCGANDiscriminator",
    "DCGANGenerator",
    "DomainDiscriminator",
    "NetworkSettings",
    "R3GANDiscriminator",
    "R3GANGenerator",
    "SNGANDiscriminator",
    "SNGANGenerator",
    "build_networks",
]
