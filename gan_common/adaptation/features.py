"""A pretrained backbone's features of every image. They are cached by the image's content, and so computed once."""

import hashlib
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from gan_common._internal.digests import digest
from gan_common._internal.display import waiting
from gan_common._internal.main_process import on_main
from gan_common._internal.memo import recall, remember
from gan_common._internal.messages import UserError
from gan_common._internal.processes import require_agreement
from gan_common.adaptation.domains import Domains, Part
from gan_common.data import ImageSet
from gan_common.evaluation.validation import CHUNK, validate
from gan_common.run import Run
from gan_common.storage.checkpoints import pinned_digest
from gan_common.training.networks import is_ours
from gan_common.training.streams import Draw, Stream

_FORMAT_VERSION = 1  # raise it when one of our backbones computes something else from the same weights


def with_features(run: Run, domains: Domains, backbone: nn.Module) -> Domains:
    """The domains, where every part has the `features` that a backbone gives its images. Every process calls it.

    Those of gan_common's backbones are cached, except with `--exact`. The run continues only with the same weights.

    Args:
        run: The run.
        domains: The data.
        backbone: A network in eval mode, from images to a vector for each. It is moved to the run's device.
    """
    weights = pinned_digest(backbone.state_dict())
    run.pin("backbone", {"weights": weights})
    require_agreement({"domains": domains.describe()})  # the processes are about to share the work
    backbone.to(run.accelerator.device)
    features_of = cache(partial(_features, run, backbone, weights))

    def add(part: Part) -> Part:
        return replace(part, features=features_of(part.data))

    return replace(
        domains,
        sources=[add(part) for part in domains.sources],
        held_out=[add(part) for part in domains.held_out],
        target=domains.target and add(domains.target),
        test=domains.test and add(domains.test),
    )


def feature_stream(part: Part, batch_size: int) -> Stream:
    """A stream of (features, labels), in the order in which `image_stream` would give that part's images.

    Args:
        part: One of the domains that `with_features` returned.
        batch_size: The stream's global batch.
    """
    features, labels = part.features_of_rows(), part.labels[part.rows]

    def stream(draw: Draw) -> tuple[Tensor, Tensor]:
        chosen = draw.share(draw.indices(len(labels), batch_size))
        return draw.to_device(features[chosen]), draw.to_device(labels[chosen])

    return stream


def _features(run: Run, backbone: nn.Module, weights: str, data: ImageSet) -> np.ndarray:
    dtype = torch.empty(0, device="cpu").numpy().dtype
    network, device = type(backbone).__name__, run.accelerator.device.type
    method = digest(_FORMAT_VERSION, network, weights, data.images.shape[1:], dtype.name, device).encode()
    keys = on_main(lambda: [hashlib.sha256(method + image.tobytes()).hexdigest() for image in data.images])
    # Cached features may have been rounded in another way, and a user's backbone may have been edited.
    uses_cache = is_ours(backbone) and not run.settings.exact
    known = on_main(lambda: recall(keys)) if uses_cache else {}
    missing = list({key: row for row, key in enumerate(keys) if key not in known}.values())
    if missing:
        at_once = CHUNK * run.accelerator.num_processes  # each is saved, so a run that is stopped loses little
        with waiting(f"Computing the features of {data.source}", len(missing)) as count:
            for start in range(0, len(missing), at_once):
                rows = missing[start : start + at_once]
                features = validate(run, data, backbone, rows=np.array(rows)).numpy()
                if not np.isfinite(features).all():
                    raise UserError(f"The backbone's features of {data.source} are not finite. Use another --backbone.")
                new = {keys[row]: vector.tobytes() for row, vector in zip(rows, features, strict=True)}
                if uses_cache:
                    on_main(partial(remember, new))
                known |= new
                count(len(rows))
    return np.stack([np.frombuffer(known[key], dtype) for key in keys])
