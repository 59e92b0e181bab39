"""Networks in plain PyTorch. They know nothing of runs or processes."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common.models.autoencoder import Autoencoder, Codebook, Reconstruction
    from gan_common.models.backbones import ResNetStages
    from gan_common.models.build import NetworkSettings, build_networks
    from gan_common.models.classifier import Backbone, Classifier, ClassifierTop, DomainDiscriminator
    from gan_common.models.dcgan import DCGANDiscriminator, DCGANGenerator
    from gan_common.models.probe import fit_ridge, probe_scores
    from gan_common.models.projected import ProjectedDiscriminator, SkipGenerator
    from gan_common.models.r3gan import R3GANDiscriminator, R3GANGenerator
    from gan_common.models.segmenter import MapDiscriminator, Segmenter, ToneCurves, likeliest_classes
    from gan_common.models.sngan import SNGANDiscriminator, SNGANGenerator
    from gan_common.models.stylegan2 import StyleGAN2Discriminator, StyleGAN2Generator
    from gan_common.models.translators import Both, PatchDiscriminator, ResidualTranslator, Restorer, UNet
else:
    __getattr__ = on_demand(__name__)

__all__ = [
    "Autoencoder",
    "Backbone",
    "Both",
    "Classifier",
    "ClassifierTop",
    "Codebook",
    "DCGANDiscriminator",
    "DCGANGenerator",
    "DomainDiscriminator",
    "MapDiscriminator",
    "NetworkSettings",
    "PatchDiscriminator",
    "ProjectedDiscriminator",
    "R3GANDiscriminator",
    "R3GANGenerator",
    "Reconstruction",
    "ResNetStages",
    "ResidualTranslator",
    "Restorer",
    "SNGANDiscriminator",
    "SNGANGenerator",
    "Segmenter",
    "SkipGenerator",
    "StyleGAN2Discriminator",
    "StyleGAN2Generator",
    "ToneCurves",
    "UNet",
    "build_networks",
    "fit_ridge",
    "likeliest_classes",
    "probe_scores",
]
