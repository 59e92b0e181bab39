"""Write docs/api.md from the docstrings of every name in an `__all__`. With --check, fail if the page is out of date.

It also fails if a public function has an argument that its docstring does not explain.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "run",
    "training",
    "data",
    "evaluation",
    "losses",
    "augment",
    "models",
    "gan",
    "adaptation",
    "presets",
    "trained",
    "checking",
]
INTRODUCTION = """# The Python interface

`make docs` writes this page from the docstrings. What it lists keeps working in later releases, and anything else may
change. [Writing your own script](own-script.md) shows how the parts fit together.

A [ported script](porting.md) needs only [`Players`](#players). One with a `Run` needs these twelve names,
in about this order. The rest of the page is for looking things up.
"""
FIRST_NAMES = {
    "run.RunSettings": "the dataclass that a script's settings extend",
    "run.parse_settings": "reads the command line into those settings",
    "run.accelerator_options": "the arguments for `Accelerator`",
    "run.Run": "gives the steps, and keeps the logs, checkpoints and exports",
    "data.load_images": "decodes any source of images, once",
    "data.image_stream": "serves those images in the same order on any layout",
    "training.normal": "serves noise in the same way",
    "training.layout_safe": "makes a network's BatchNorm, dropout and spectral norm independent of the layout",
    "training.Player": "a network with its optimizer, which learns in its `turn`",
    "training.Step": "draws a `batch`, and says what is due with `every`",
    "training.EMA": "an average of a player's weights",
    "evaluation.Evaluator": "logs a generator's pictures and scores",
}
_LONGEST_SIGNATURE = 110


def page() -> str:
    package: Any = griffe.load("gan_common", search_paths=[PAGE.parents[1]], docstring_parser="google")
    modules = [package, *(package[name] for name in MODULES)]
    parts = [INTRODUCTION, "| Name | From | What it is, or does |\n|---|---|---|"]
    for path, purpose in FIRST_NAMES.items():
        source, name = package[path].parent.path, package[path].name
        parts[-1] += f"\n| [`{name}`](#{name.lower()}) | `{source}` | {purpose} |"
    parts.append("| Module | Holds |\n|---|---|")
    for module in modules:
        parts[-1] += f"\n| [`{module.path}`](#{module.path.replace('.', '')}) | {_prose(module).splitlines()[0]} |"
    for module in modules:
        parts.append(f"## {module.path}")
        for name in module.exports:
            member = module.members[name]
            parts += _describe(member.final_target if member.is_alias else member)
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _describe(member: Any) -> Iterator[str]:
    yield f"### `{member.name}`"
    if member.is_attribute:
        yield _prose(member)
    elif member.is_function:
        yield from (_signature(member.name, member), _prose(member), _arguments(member, member))
    else:
        yield from _describe_class(member)


def _describe_class(kind: Any) -> Iterator[str]:
    if _explained(kind):  # a class whose arguments go unexplained is one that only the package makes, or a dataclass
        yield from (
            _signature(kind.name, kind.members["__init__"]),
            _prose(kind),
            _arguments(kind.members["__init__"], kind),
        )
    else:
        yield _prose(kind)
    if bases := [f"`{base.name}`" for base in kind.mro() if _has_a_section(base)]:
        yield f"It also has everything that {', '.join(bases)} {'have' if len(bases) > 1 else 'has'}."
    owners = [*reversed([base for base in kind.mro() if not _has_a_section(base)]), kind]
    if bases:  # private bases of those are listed there
        owners = [owner for owner in owners if owner is kind or owner.module is kind.module]
    members = {name: member for owner in owners for name, member in owner.members.items() if _is_offered(member)}
    if attributes := [member for member in members.values() if member.is_attribute]:
        yield "Fields, with their defaults:" if "dataclass" in kind.labels else "Attributes:"
        yield "\n".join(
            f"- `{attribute.name}`{_default(attribute)}: {_one_line(_prose(attribute))}" for attribute in attributes
        )
    for method in (member for member in members.values() if member.is_function):
        name = f"{kind.name}(...)" if method.name in ("__call__", "forward") else f"{kind.name}.{method.name}"
        yield from (f"#### `{name}`", _signature(name, method), _prose(method), _arguments(method, method))


def _has_a_section(kind: Any) -> bool:
    return kind.name.endswith("Settings") and any(
        kind.name in (module.exports or ()) for module in kind.package.modules.values()
    )


def _is_offered(member: Any) -> bool:
    is_named_publicly = member.name == "__call__" or not member.name.startswith("_")
    return is_named_publicly and bool(member.docstring) and not member.docstring.value.startswith("Internal:")


def _default(attribute: Any) -> str:
    """Of a dataclass's field, without the `option(...)` around it."""
    if "dataclass" not in attribute.parent.labels or attribute.value is None:
        return ""
    value = attribute.value
    if isinstance(value, griffe.ExprCall):
        value = next((argument for argument in value.arguments if not isinstance(argument, griffe.ExprKeyword)), None)
    return "" if value is None else f" (`{value}`)"


def _parameters(function: Any) -> list[Any]:
    return [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]


def _signature(name: str, function: Any) -> str:
    written, has_star = [], False
    for parameter in _parameters(function):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not has_star:
            written.append("*")
        has_star |= bool(stars) or parameter.kind.value == "keyword-only"
        written.append(stars + parameter.name + ("" if stars or parameter.default is None else f"={parameter.default}"))
    returns = "" if str(function.returns) == "None" else f" -> {function.returns}"
    if any(str(decorator.value) == "contextmanager" for decorator in function.decorators):
        name, returns = f"with {name}", ":"
    line = f"{name}({', '.join(written)}){returns}"
    if len(line) > _LONGEST_SIGNATURE:
        line = f"{name}(\n    {', '.join(written)}\n){returns}"
    return f"```text\n{line}\n```"


def _prose(member: Any) -> str:
    if not member.docstring:
        sys.exit(f"{member.path} is public, and needs a docstring.")
    return "\n\n".join(
        section.value for section in member.docstring.parse(warnings=False) if section.kind.value == "text"
    )


def _explained(member: Any) -> dict[str, str]:
    sections = member.docstring.parse(warnings=False) if member.docstring else []
    return {
        argument.name: argument.description
        for part in sections
        if part.kind.value == "parameters"
        for argument in part.value
    }


def _arguments(function: Any, documented: Any) -> str:
    explained, names = _explained(documented), [parameter.name for parameter in _parameters(function)]
    if list(explained) != names:
        sys.exit(f"The Args of {documented.path} must be {names}, and are {list(explained)}.")
    return "\n".join(f"- `{name}`: {_one_line(text)}" for name, text in explained.items())


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit("docs/api.md is out of date. Run `make docs`.")
