"""Finding, decoding, caching and serving images."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common.adaptation.domains import Domains, DomainSettings, Part, describe_domains, load_domains
    from gan_common.data.image_set import ImageSet
    from gan_common.data.load import DataSettings, ImageFacts, describe_images, load_images
    from gan_common.data.own_dataset import dataset_stream
    from gan_common.data.serving import array_stream, image_stream
    from gan_common.data.sources.listing import matching_name
    from gan_common.data.text_model import TextModel
    from gan_common.segmentation.data import IGNORED, SegmentationData, SegmentationSettings, load_segmentation
    from gan_common.translation.crops import Crops, load_crops, load_pairs
    from gan_common.translation.pairs import CropSettings, PairFacts, PairSettings, describe_pairs
else:
    __getattr__ = on_demand(__name__)

__all__ = [
    "IGNORED",
    "CropSettings",
    "Crops",
    "DataSettings",
    "DomainSettings",
    "Domains",
    "ImageFacts",
    "ImageSet",
    "PairFacts",
    "PairSettings",
    "Part",
    "SegmentationData",
    "SegmentationSettings",
    "TextModel",
    "array_stream",
    "dataset_stream",
    "describe_domains",
    "describe_images",
    "describe_pairs",
    "image_stream",
    "load_crops",
    "load_domains",
    "load_images",
    "load_pairs",
    "load_segmentation",
    "matching_name",
]
