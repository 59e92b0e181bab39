"""Whether a generator that trained on captioned photographs follows prompts that it has never seen.

    python benchmarks/captions.py write flowers_with_captions
    accelerate launch scripts/train_cgan.py --data flowers_with_captions --captions --output-dir runs/captions
    python benchmarks/captions.py measure runs/captions --picture prompts.png

The captions are written by rule, from each photograph's class and the colour that its centre has most of. The same
rule names the colour of a sample, and a linear probe on ResNet-18 features of the real photographs names its kind.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw

from gan_common.data import load_images
from gan_common.evaluation import picture_grid
from gan_common.evaluation.conditions import LinearProbe
from gan_common.evaluation.extractors import load_extractor
from gan_common.trained import TrainedModel

SOURCE, SIDE, SAMPLES = "flowers-sample", 64, 50
HUES = {"red": (345, 15), "orange": (15, 38), "yellow": (38, 65), "purple": (250, 305), "pink": (305, 345)}
WORDINGS = (
    "a {} {}", "a photo of a {} {}", "a close-up of a {} {}", "{} {} in bloom", "this is a {} {}",
    "one {} {}, outdoors", "a picture showing a {} {}", "a fresh {} {} with its petals open",
)  # fmt: skip
WITHHELD = [("red", "tulip"), ("yellow", "rose"), ("pink", "daisy")]  # no such photograph trains
COMMON = [("white", "daisy"), ("yellow", "sunflower"), ("yellow", "dandelion"), ("red", "rose"), ("pink", "tulip")]
SYNONYMS = [("crimson", "red", "rose"), ("golden", "yellow", "tulip"), ("snowy", "white", "rose")]
# Each prompt, with the colour and the kind that it asks for.
PROMPTS = {
    "a new wording": [(f"I saw a lovely {colour} {kind} today", colour, kind) for colour, kind in COMMON],
    "a withheld pair": [(f"a {colour} {kind}", colour, kind) for colour, kind in WITHHELD],
    "a new word": [(f"a {word} {kind}", colour, kind) for word, colour, kind in SYNONYMS],
}


def colour_of(picture: Image.Image) -> str | None:
    """None unless some colour of petals fills a tenth of the centre."""
    centre = picture.crop((SIDE // 8, SIDE // 8, SIDE * 7 // 8, SIDE * 7 // 8)).convert("HSV")
    hue, saturation, value = np.asarray(centre).transpose(2, 0, 1) / 255
    is_vivid = (saturation > 0.3) & (value > 0.45)
    shares = {
        name: (is_vivid & ((360 * hue - low) % 360 < (high - low) % 360)).mean() for name, (low, high) in HUES.items()
    }
    shares["white"] = ((saturation < 0.15) & (value > 0.7)).mean()
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > 0.1 else None


def kind_of(class_name: str) -> str:
    return class_name.removesuffix("s")


def write(folder: Path, /) -> None:
    """Save the bundled flowers, each with a .txt beside it."""
    data, rng, written = load_images(SOURCE, SIDE), np.random.default_rng(0), Counter[str]()
    assert data.labels is not None and data.classes is not None
    folder.mkdir()
    for number, (pixels, label) in enumerate(zip(data.images, data.labels, strict=True)):
        picture = Image.fromarray(pixels.transpose(1, 2, 0))
        colour, kind = colour_of(picture), kind_of(data.classes[label])
        if colour and (colour, kind) not in WITHHELD:
            picture.save(folder / f"{number}.png")
            (folder / f"{number}.txt").write_text(rng.choice(WORDINGS).format(colour, kind))
            written[f"{colour} {kind}"] += 1
    print(f"Wrote {written.total():,} photographs: {dict(written.most_common())}")


@torch.no_grad()
def measure(run: Path, /, picture: Path | None = None) -> None:
    """Count the samples that have the colour and the kind of their prompt. A blind generator gives the baseline."""
    model, real, extractor = (
        TrainedModel(run),
        load_images(SOURCE, SIDE),
        load_extractor("resnet18", None, torch.device("cpu")),
    )
    assert real.labels is not None and real.classes is not None
    kinds = list(map(kind_of, real.classes))
    features = torch.cat([extractor(chunk) for chunk in torch.tensor(real.images).split(50)])
    probe, text_model = LinearProbe(features, torch.tensor(real.labels), len(kinds)), model.text_model()
    print(f"The probe names the kind of {probe.held_out_accuracy:.0%} of real photographs that it has not seen.")

    prompts = [prompt for group in PROMPTS.values() for prompt in group]
    samples = {text: model.sample(SAMPLES, embeddings=text_model.embed([text])) for text, _, _ in prompts}
    pixels = {text: torch.tensor(np.array(pictures)).permute(0, 3, 1, 2) for text, pictures in samples.items()}
    colours = {text: np.array([colour_of(sample) for sample in pictures]) for text, pictures in samples.items()}
    sample_features = {text: extractor(images) for text, images in pixels.items()}

    def obedience(text: str, colour: str, kind: str) -> tuple[float, float]:
        asked = torch.full((SAMPLES,), kinds.index(kind))
        return (colours[text] == colour).mean(), probe.is_right(sample_features[text], asked).mean().item()

    for name, group in PROMPTS.items():
        rows = []
        for text, colour, kind in group:
            blind = np.mean([obedience(other, colour, kind) for other in samples], axis=0)  # whatever the prompt was
            rows.append([*obedience(text, colour, kind), *blind])
            print("  {}: colour {:.0%}, kind {:.0%}".format(text, *rows[-1]))
        print("{}: colour {:.0%}, kind {:.0%}; blind, {:.0%} and {:.0%}".format(name, *np.mean(rows, axis=0)))
    if picture:
        grid = picture_grid(torch.cat([images[:8] for images in pixels.values()]), 8)
        named = Image.new("RGB", (grid.width + 220, grid.height), "white")
        named.paste(grid, (220, 0))
        for row, text in enumerate(samples):
            ImageDraw.Draw(named).text(
                (4, (row + 0.5) * grid.height / len(samples)), text, "black", anchor="lm", font_size=12
            )
        named.save(picture)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"write": write, "measure": measure})
