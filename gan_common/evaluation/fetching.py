"""Getting an extractor onto every process, with one download for each machine."""

from collections.abc import Callable

from gan_common.evaluation.extractors import Extractor
from gan_common.messages import UserError, is_speaker, warn
from gan_common.processes import from_all, wait_patiently


def fetch_extractor(load: Callable[[str], Extractor], name: str, *, may_fall_back: bool = False) -> Extractor:
    """Every process calls it, and all get the same extractor or the same error. The fallback is ResNet-18."""
    try:
        return _one_process_first(load, name)
    except UserError as error:
        if not may_fall_back or name == "resnet18":
            raise
        warn(f"Falling back on ResNet-18's features, whose distance is not FID. {error}", once=True)
    return _one_process_first(load, "resnet18")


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
