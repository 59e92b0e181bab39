"""Choosing an extractor, and getting it onto every process, with one download for each machine."""

from collections.abc import Callable

import torch

from gan_common.evaluation.extractors import Extractor, extractor_name
from gan_common.messages import UserError, is_speaker, warn
from gan_common.processes import from_all, wait_patiently


def choose_extractor(
    load: Callable[[str], Extractor],
    asked: str,
    inception_weights: str | None,
    earlier: str | None,
    device: torch.device,
    *,
    trains_against_resnet: bool,
) -> Extractor:
    """The extractor that --fid-features stands for in a run. `earlier` is that of its first score, which it keeps."""
    stand_in = "dinov2" if trains_against_resnet else "resnet18"
    name = extractor_name(asked, inception_weights, earlier, device, stand_in)
    if trains_against_resnet and name == "resnet18":
        warn(
            "This run trains against ResNet-18, whose distance will flatter it. --fid-features dinov2 is independent.",
            once=True,
        )
    may_fall_back = asked == "auto" and not inception_weights and not earlier
    return fetch_extractor(load, name, fallback=stand_in if may_fall_back else None)


def fetch_extractor(load: Callable[[str], Extractor], name: str, *, fallback: str | None = None) -> Extractor:
    """Every process calls it, and all get the same extractor or the same error."""
    try:
        return _one_process_first(load, name)
    except UserError as error:
        if fallback is None or fallback == name:
            raise
        warn(f"Falling back on {fallback}'s features, whose distance is not FID. {error}", once=True)
    return _one_process_first(load, fallback)


def _one_process_first(load: Callable[[str], Extractor], name: str) -> Extractor:
    """The others then find the weights in the machine's cache, or hear of the failure without waiting for their own."""
    loaded = []
    for is_my_turn in (is_speaker(), not is_speaker()):
        problem = None
        try:
            loaded += [load(name)] if is_my_turn else []
        except UserError as error:
            problem = str(error)
        wait_patiently()
        if problem := next(filter(None, from_all(problem)), None):
            raise UserError(problem)
    return loaded[0]
