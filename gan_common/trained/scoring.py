"""Every score of a generator or a set of images, with the processes of a launch sharing the work."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import PartialState, is_initialized
from torch import Tensor

from gan_common._internal.digests import state_digest
from gan_common._internal.display import waiting
from gan_common._internal.files import encoded, new_folder, refuse_inside_data, write_new, writing
from gan_common._internal.main_process import on_main
from gan_common._internal.messages import UserError, say, some_of, warn
from gan_common._internal.processes import require_agreement
from gan_common.data import DataSettings, ImageSet, load_images, matching_name
from gan_common.data.load import open_source
from gan_common.data.pixels import Size, upright_size
from gan_common.evaluation import EvalSettings, FixedInputs, check_copying, check_scoring, fixed_subset
from gan_common.evaluation.extractors import (
    inception_if_available,
    main_extractor,
)
from gan_common.evaluation.metrics import FEWEST_FOR_ALL_SCORES, all_scores
from gan_common.evaluation.pictures import nearest_grid
from gan_common.evaluation.scorer import Images, Scorer
from gan_common.evaluation.validation import CHUNK, Sharing
from gan_common.run import RunSettings, accelerator_options
from gan_common.run.launch import set_up_process
from gan_common.trained.inputs import GeneratorInputs
from gan_common.trained.locating import is_model
from gan_common.trained.model import TrainedModel

_SAMPLES_OF_AN_UNSCORED_RUN = 10_000
_FORMAT_VERSION = 1
_SAMPLES_IN_PAPERS = 50_000
_NEAREST_ROWS = 12


@dataclass(frozen=True)
class Subject:
    """What is scored: a generator's images or stored ones, with the real images to compare them with."""

    images: Images
    digest: str  # of the images, or of the generator and its seed
    real: ImageSet
    paths: list[Path]  # where images were read from
    protocol: dict[str, Any]  # what else a reader needs to repeat the score
    earlier: dict[str, Any]  # the protocol that training scored it with, if any, and its file of weights
    most_rows: int = CHUNK  # to make at once
    trained_against_resnet: bool = False
    earlier_fid: dict[str, Any] = field(default_factory=dict)  # the protocol of the FID that training logged beside it

    @property
    def count(self) -> int:
        return self.images.chunks.count


@dataclass(kw_only=True)
class ScoreSettings(DataSettings):
    """What to score against, and how."""

    data: str | None = None
    """The real images: any source. By default, the run's."""
    embedding_column: str | None = None
    """The column of the real data that a generator takes its embeddings from. By default, the run's."""
    eval_samples: int | None = None
    """Images to score. By default as many as training scored, else 10,000; of a folder, all."""
    image_size: int | tuple[int, int] | None = None
    """For a folder: the shorter side to compare at, or the height and the width. By default, its own."""
    seed: int | None = None
    """Decides a generator's noise. By default, the run's."""
    text_model: str | None = None
    """For a generator of captions: the folder of the model that embedded them, if it has moved."""
    network: str | None = None
    """For a generator of your own: FILE.py:NAME of the class or function that builds it."""
    eval_real_samples: int | None = None
    """Real images to score against, up to all there are. By default as many as training took, or as are scored."""
    fid_features: Literal["auto", "inception", "resnet18", "dinov2"] = "auto"
    """auto takes the run's, or else the light one that training would, and adds FID where Inception can be had."""
    inception_weights: str | None = None
    """A file with torch-fidelity's Inception weights, in place of its download. All scores are then Inception's."""
    output_dir: Path | None = None
    """Where scores.json and nearest.png go. By default, a new folder under evaluations/."""


def images_subject(source: str, settings: ScoreSettings, device: torch.device) -> Subject:
    reading = DataSettings(
        channels=settings.channels, encoding=settings.encoding, max_unreadable=settings.max_unreadable
    )
    sizes = stored_sizes(source, reading)
    if settings.data is None:
        raise UserError(f"Pass the real images to compare {source} with, as --data SOURCE.")
    size = _size_to_compare_at(source, sizes, settings.image_size)
    # Images of one shape come from a generator whose real images were cropped to it. Others are all taken whole.
    shapes = [*sizes, size] if isinstance(settings.image_size, tuple) else sizes
    real = load_images(settings.data, size, settings, stretch=len({height / width for height, width in shapes}) > 1)
    images = load_images(source, size, replace(reading, value_range=real.value_range), stretch=True)
    count = len(images) if settings.eval_samples is None else settings.eval_samples
    if count > len(images):
        raise UserError(f"{source} has {len(images):,} images, not {count:,}. Lower --eval-samples, or leave it out.")
    scored = Images(images, fixed_subset(len(images), max(count, 0)), None, device)
    return Subject(scored, images.fingerprint, real, images.paths + real.paths, {"data": settings.data}, {})


def _size_to_compare_at(source: str, sizes: dict[Size, str], asked: int | Size | None) -> Size:
    if isinstance(asked, tuple):
        return asked
    shorter_sides = {min(size): name for size, name in sizes.items()}
    if asked is None and len(shorter_sides) > 1:
        listed = some_of([f"{name} has {side} px" for side, name in shorter_sides.items()])
        raise UserError(f"The images of {source} differ in size: {listed}. Remove any strays, or pass --image-size.")
    height, width = sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]
    scale = 1 if asked is None else asked / min(height, width)
    return round(scale * height), round(scale * width)


def generator_subject(path: str, settings: ScoreSettings, device: torch.device) -> Subject:
    model = TrainedModel.from_pretrained(path, device=device, network=settings.network)
    takes, run = model.inputs, model.run_config
    with waiting("Sampling"):
        (picture,) = model.sample(embeddings=np.zeros(takes.embedding_dim) if takes.embedding_dim else None)
    if settings.image_size not in (None, min(picture.size), picture.size[::-1]):
        size = f"{picture.width} x {picture.height}"
        raise UserError(f"This generator is scored at its own size, {size}. Leave out --image-size.")
    recipe = model.config["recipe"] | run.get("recipe", {})
    source, real = _real_images(model, (picture.height, picture.width), recipe, settings)
    if model.config["data_fingerprint"] not in (None, real.fingerprint):
        warn("These are not the images that the run was trained on, so the score will differ from the logged one.")

    seed = recipe["seed"] if settings.seed is None else settings.seed
    own_score = model.config["score"] if "extractor" in (model.config["score"] or {}) else None
    facts = run.get("facts", {})
    earlier = own_score or facts.get("evaluation") or facts.get("fid", {})
    earlier, count = earlier | {"file": run.get("options", {}).get("inception_weights")}, settings.eval_samples
    count = earlier.get("generated_samples", _SAMPLES_OF_AN_UNSCORED_RUN) if count is None else count
    inputs = FixedInputs(max(count, 0), takes.noises, _conditions(takes, real), seed=seed, device=device)
    most_rows = run.get("layout", {}).get("inference_rows", CHUNK)
    protocol = {"data": source, "seed": seed, "step": model.config["step"]}
    had_backbone = "backbone" in facts or recipe.get("architecture") in ("projected", "hybrid")  # an export alone
    images = Images(inputs, None, model.pixels, device)
    digest = state_digest([model.network.state_dict(), seed])[:32]
    earlier_fid = facts.get("fid", {}) if settings.eval_samples is None and settings.eval_real_samples is None else {}
    return Subject(images, digest, real, real.paths, protocol, earlier, most_rows, had_backbone, earlier_fid)


def _real_images(
    model: TrainedModel, size: tuple[int, int], recipe: dict[str, Any], settings: ScoreSettings
) -> tuple[str, ImageSet]:
    """The run's own data is read as the run read it, wherever it has moved to. Flags win."""
    source = settings.data or recipe.get("data")
    if source is None:
        raise UserError("This export does not say where its real images are. Pass them as --data SOURCE.")
    column = (settings.embedding_column or recipe.get("embedding_column")) if model.inputs.embedding_dim else None
    asked = {
        setting.name: value
        for setting in fields(DataSettings)
        if (value := getattr(settings, setting.name)) != setting.default
    }
    asked["value_range"] = model.converter(settings.value_range).value_range
    own = DataSettings(
        **{setting.name: recipe.get(setting.name, setting.default) for setting in fields(DataSettings)} | asked
    )
    plain = replace(DataSettings(channels=own.channels), **asked)
    load = partial(load_images, source, size, embedding_column=column)
    if "text_model" in model.config["data"] and not column:
        load = partial(
            load, captions=recipe.get("caption_column") or True, text_model=model.text_model(settings.text_model)
        )
    if "data" in recipe and Path(source).resolve() == Path(recipe["data"]).resolve():
        try:
            return source, load(own)
        except UserError as error:
            raise UserError(f"{error}\nThat is the run's data. If it is elsewhere now, pass --data.") from error
    with suppress(UserError):  # other data need not have the run's split or columns
        if own != plain and (real := load(own)).fingerprint == model.config["data_fingerprint"]:
            return source, real
    return source, load(plain)


def _conditions(takes: GeneratorInputs, real: ImageSet) -> np.ndarray | None:
    """The generator gets the real images' labels or embeddings, as in training."""
    if length := takes.embedding_dim:
        if real.embeddings is None or real.embeddings.shape[1] != length:
            raise UserError(f"This generator takes embeddings of {length} numbers. Name them with --embedding-column.")
        return real.embeddings
    if not takes.classes:
        return None
    indices = [takes.indices.get(matching_name(name)) for name in real.classes or ()]
    if real.labels is None or real.labels.min() < 0 or None in indices:
        warn("The real images are not all labelled with the generator's classes, so it makes as many of each class.")
        return np.arange(len(takes.classes))
    return np.array(indices)[real.labels]


@torch.no_grad()
def score(subject: str, settings: ScoreSettings) -> dict[str, Any] | None:
    """Score a run, an export or a source of images. Every process calls it.

    The main process gets what is written to scores.json, and the others get None.

    Args:
        subject: A run folder, an export, a model's id on the Hub, or any source of images.
        settings: What to score against, and how.
    """
    if is_initialized():  # this process has trained, and Accelerate refuses to change its mixed precision
        accelerator = Accelerator(cpu=PartialState().device.type == "cpu")
    else:
        accelerator = Accelerator(**accelerator_options(RunSettings(mixed_precision="no")))
        set_up_process(accelerator)
    device, folder = accelerator.device, settings.output_dir and settings.output_dir.expanduser()
    scored = (generator_subject if is_model(subject) else images_subject)(subject, settings, device)
    real_count = settings.eval_real_samples
    if real_count is None:
        real_count = scored.earlier.get("real_samples") if settings.eval_samples is None else None
    real_rows = fixed_subset(len(scored.real), max(scored.count if real_count is None else real_count, 0))
    _judge_counts(scored, len(real_rows))
    check_scoring(
        EvalSettings(fid_features=settings.fid_features, inception_weights=settings.inception_weights), scored.count
    )
    to_score = {"real_images": scored.real.fingerprint, "real_samples": len(real_rows), "samples": scored.count}
    require_agreement({"scoring": to_score | {"scored": scored.digest, "extractor": settings.fid_features}})
    main, fid = _scorers(scored, real_rows, settings)
    on_main(lambda: _require_free(folder, scored))

    def features_by(scorer: Scorer, images: Images) -> tuple[Tensor, Tensor]:
        counts = f"{images.chunks.count:,} images against {scorer.real.chunks.count:,} real ones"
        say(f"Scoring {counts}, with {scorer.extractor.name}.")
        return scorer.features(images, Sharing(accelerator, scored.most_rows))

    features = features_by(main, scored.images)
    if fid:
        for_fid = features_by(fid, scored.images.at_most(scored.earlier_fid.get("generated_samples", scored.count)))
    is_main = accelerator.is_main_process
    accelerator.end_training()  # the rest is the main process's, and can outlast a collective's timeout
    if not is_main:
        return None

    height, width = scored.real.images.shape[2:]
    protocol = {
        "scored": subject,
        **scored.protocol,
        "data_fingerprint": scored.real.fingerprint,
        "image_size": width if height == width else [height, width],
        **main.protocol(scored.count),
        "torch_fidelity": metadata.version("torch-fidelity"),
    }
    scores = all_scores(*features, main.extractor, device) | check_copying(*features)
    if fid:
        scores = all_scores(*for_fid, fid.extractor, device) | scores  # the main precision and recall win
        protocol["fid"] = fid.protocol(len(for_fid[0]))
    result = {"format_version": _FORMAT_VERSION, **scores, "protocol": protocol}
    folder = folder or new_folder(Path("evaluations"), "scores")
    write_new(folder / "scores.json", f"{json.dumps(result, indent=2)}\n".encode())
    samples = scored.images.first_pixels(scored.most_rows)[:_NEAREST_ROWS]
    with waiting("Finding the nearest real images"):
        write_new(folder / "nearest.png", encoded(nearest_grid(samples, scored.real.images)))
    say(f"Wrote scores.json and nearest.png (each row: a sample, then its nearest real images) to {folder}")
    return result


def _scorers(scored: Subject, real_rows: np.ndarray, settings: ScoreSettings) -> tuple[Scorer, Scorer | None]:
    """The main one, and Inception's if FID is to be taken too."""
    device, file = scored.images.device, settings.inception_weights or scored.earlier.get("file")
    real, earlier = Images(scored.real, real_rows, None, device), scored.earlier.get("extractor")
    asked = "inception" if settings.inception_weights else settings.fid_features
    extractor = main_extractor(asked, file, device, earlier, trains_against_resnet=scored.trained_against_resnet)
    if earlier == extractor.name and scored.earlier["extractor_weights"] != extractor.weights:
        warn("Training scored with other weights in the extractor, so the score will differ from the logged one.")
    inception = inception_if_available(file, device) if asked == "auto" and extractor.name != "inception" else None
    fewer_real = real.at_most(scored.earlier_fid.get("real_samples", len(real_rows)))
    return Scorer(extractor, real), Scorer(inception, fewer_real) if inception else None


def _judge_counts(scored: Subject, real: int) -> None:
    counts = f"{scored.count:,} scored and {real:,} real images"
    if min(scored.count, real) < FEWEST_FOR_ALL_SCORES:
        raise UserError(
            f"{counts} are too few: each side needs {FEWEST_FOR_ALL_SCORES}. Raise --eval-samples, or add images."
        )
    if scored.count < _SAMPLES_IN_PAPERS or real < min(len(scored.real), _SAMPLES_IN_PAPERS):
        warn(
            f"{counts} are too few to compare with papers, because small samples inflate the distance. "
            f"Papers take FID, from {_SAMPLES_IN_PAPERS:,} and all the real images: "
            f"--fid-features inception --eval-samples {_SAMPLES_IN_PAPERS} --eval-real-samples {len(scored.real)}."
        )


def _require_free(folder: Path | None, scored: Subject) -> None:
    refuse_inside_data(folder or Path("evaluations"), scored.paths, "--output-dir")
    if folder:
        if any((folder / name).exists() for name in ("scores.json", "nearest.png")):
            raise UserError(f"{folder} holds scores already. Choose another --output-dir.")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)


def stored_sizes(source: str, settings: DataSettings) -> dict[Size, str]:
    """Each height and width that a source's images have when they are upright, with the name of one such image."""
    sizes: dict[Size, str] = {}
    for item in open_source(source, settings).read().items:
        with suppress(Exception), item.open() as image:  # loading names the files that can't be read
            sizes.setdefault(upright_size(image), item.name)
    if not sizes:
        raise UserError(f"There are no readable images in {source}. Pass a run, an export, or a folder of images.")
    return sizes
