"""Datasets on the Hub: downloading only the split that is needed, and saying why a download failed."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from gan_common.data.sources.listing import Selection
from gan_common.data.sources.splits import choose_split
from gan_common.messages import first_line


def load_from_hub(name: str, selection: Selection, notes: list[str]) -> Any:
    """What `load_dataset` gives, which would download every split to give one. A note on the choice joins `notes`."""
    import datasets

    # In the usual place, a dataset that lacks some splits would be taken for the whole by the user's other programs.
    wanted = quote(selection.split or ("test" if selection.prefer_test else "train"), safe="")
    cache = Path(datasets.config.HF_DATASETS_CACHE, "gan_common", f"split-{wanted}")
    try:
        builder = datasets.load_dataset_builder(name, selection.config, cache_dir=str(cache))
    except ConnectionError:  # the whole of it may have been downloaded earlier
        return datasets.load_dataset(name, selection.config)
    files = builder.config.data_files or {}  # there are none where it comes from the cache, without the Hub
    if len(files) > 1:
        split, notes[:] = choose_split(list(map(str, files)), selection)
        builder.config.data_files = type(files)({split: files[split]})
    builder.download_and_prepare(verification_mode="no_checks")  # they would miss the other splits
    return builder.as_dataset()


def why_not_loaded(name: str, error: BaseException, not_here: str) -> str:
    """`not_here` says that the name is no local path either. It comes first only if the Hub has no such dataset."""
    from datasets.exceptions import DatasetNotFoundError

    reason = first_line(error)
    if "is a gated dataset" in reason:
        return (
            f"{name} is a gated dataset. Accept its terms at https://huggingface.co/datasets/{name}, and log in with "
            "`hf auth login`."
        )
    if isinstance(error, DatasetNotFoundError):
        return f"{not_here}\nIf you meant a Hub dataset, check its id and `hf auth login`: {reason}"
    if isinstance(error, ConnectionError | TimeoutError) or "connection" in reason.lower():
        return (
            f"Can't reach the Hub, and {name} has not been downloaded: {reason}\n"
            "Check the network and HF_HUB_OFFLINE, or run once where there is a network and copy HF_HOME here.\n"
            f"If you meant a path: {not_here}"
        )
    return f"`datasets` can't load {name} from the Hub: {reason}\nTry again, or download it and pass its folder."
