"""A reader for each kind of source. One is imported only when a source of its kind is met."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common.data.sources.arrays import list_arrays
    from gan_common.data.sources.arrow import holds_image_files, list_parquet
    from gan_common.data.sources.downloads import find_downloads, is_idx_images, list_download, list_sample
    from gan_common.data.sources.folders import list_tree
    from gan_common.data.sources.repositories import hub_source, list_local_repository, list_saved
    from gan_common.data.sources.text_tables import image_list_source
else:
    __getattr__ = on_demand(__name__)

__all__ = [
    "find_downloads",
    "holds_image_files",
    "hub_source",
    "image_list_source",
    "is_idx_images",
    "list_arrays",
    "list_download",
    "list_local_repository",
    "list_parquet",
    "list_sample",
    "list_saved",
    "list_tree",
]
