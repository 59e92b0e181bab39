"""An export's README.md, in the Hub's format."""

import json
from typing import Any

from gan_common._internal.display import score_text


def model_card(description: dict[str, Any], needs_own_code: bool) -> bytes:
    arguments, score = description["arguments"] or {}, description["score"]
    tag, task, use = _kind(description)
    front = f"library_name: gan-common\ntags: [{tag}]" + (f"\npipeline_tag: {task}" if task else "")
    heading = f"---\n{front}\n---\n\n# {description['architecture']}\n"
    lines = [f"Trained for {description['step']:,} steps by `{description['script']}.py`, on gan_common.", ""]
    if needs_own_code:
        lines += ["This export holds weights and no code. To load it, pass the class or function that builds it.", ""]
    network = ", network=build_network" if needs_own_code else ""
    lines += ["```python", "from gan_common.trained import TrainedModel", ""]
    lines += [f'model = TrainedModel.from_pretrained("this folder, or its id on the Hub"{network})']
    if "text_model" in description["data"]:
        lines += ['vectors = model.text_model().embed(["your prompt"])']
    lines += [use, "```", ""]
    if score:
        about = f", {score['about']}" if score["about"] else ""
        direction = f" {score['better'].capitalize()} is better." if score["better"] else ""
        lines += ["## Score", "", f"`{score['key']}`: **{score_text(score['value'])}**{about}.{direction}", ""]
    for title, values in {"Recipe": description["recipe"], "Network": arguments}.items():
        if values:
            lines += [f"## {title}", "", "```json", _one_to_a_line(values), "```", ""]
    return "\n".join([heading, *lines]).encode(errors="backslashreplace")


def _kind(description: dict[str, Any]) -> tuple[str, str, str]:
    """The model's tag and task on the Hub, and a line of Python that uses it."""
    arguments = description["arguments"] or {}
    match description["task"]:
        case "generation" if length := arguments["embedding_dim"]:
            return "gan", "", f"pictures = model.sample(16, seed=0, embeddings=vectors)  # of {length} numbers"
        case "generation":
            task = "" if arguments["classes"] else "unconditional-image-generation"
            return "gan", task, "pictures = model.sample(16, seed=0)"
        case "segmentation":
            return "domain-adaptation", "image-segmentation", "logits = model.network(images)  # N x classes x H x W"
        case "classification":
            use = "logits, features = model.network(images)  # images are N x C x H x W, in [-1, 1]"
            return "domain-adaptation", "image-classification", use
        case "translation":
            return "gan", "image-to-image", "result = model.translate(picture)  # both are Pillow's"
    return "pytorch", "", "network = model.network  # the plain module, in eval mode"


def _one_to_a_line(values: dict[str, Any]) -> str:
    """JSON escapes line breaks, so no name can end the code block."""
    pairs = [f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    return "{\n" + ",\n".join(pairs) + "\n}"
