"""Which files are an input and its output. They are matched by a table or by name, and never by order."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from gan_common._internal.messages import UserError
from gan_common.data.sources.finding import find_source
from gan_common.data.sources.listing import Item, Listing, Source, fail, matching_name
from gan_common.data.sources.metadata import SeveralTables
from gan_common.data.sources.splits import split_name

Words = tuple[str, ...]
Partners = tuple[list[Item], list[Item]]  # the inputs and the outputs that have one name
File = tuple[Item, int, str]  # 0 for an input or 1 for an output, and the name that is matched


def find_pairs(found: Source, sides: list[str]) -> Listing:
    """Items that each have a `partner`. `sides` are --input-column and --output-column."""
    name, by_row = found.name, replace(found.selection, image_column=sides[0], partner_column=sides[1])
    try:  # a table says which images belong together, whatever their files are called
        return find_source(name, by_row).read_images()
    except SeveralTables:
        raise
    except UserError as error:
        if listing := _by_name(found, sides):
            return listing
        problem = str(error).replace("--image-column", "--input-column or --output-column")
        raise UserError(f"{name} has no folders or columns called {' and '.join(sides)}.\n{problem}") from error


def _by_name(found: Source, sides: list[str]) -> Listing | None:
    try:
        listing = found.read()
    except UserError:  # a table with several image columns. If it is anything else, reading a column says so too.
        return None
    items, notes = listing.items if isinstance(listing.items, list) else [], list(listing.notes)
    files = _files(items, sides)
    if len({side for _, side, _ in files}) < 2:
        return None
    groups = _grouped(files)
    if not all(map(_is_whole, groups)):
        looser = _loosely_grouped(files)
        if sum(map(_is_whole, looser)) > sum(map(_is_whole, groups)):
            groups, ((input,), (output,)) = looser, next(filter(_is_whole, looser))
            notes.append(f"names are matched without their common start and end: {input.name} with {output.name}")
    if not any(map(_is_whole, groups)):
        input, output = (next(item for item, side, _ in files if side == wanted) for wanted in (0, 1))
        raise UserError(
            f"No input has an output of the same name. The first are {input.name} and {output.name}, and files are "
            f"never paired by their order.\nRename them, or list the pairs in a CSV with the columns "
            f"{' and '.join(sides)}. If a side has several versions, name one of their folders with --input-column or "
            "--output-column. For images that are not pairs, use train_cyclegan.py."
        )
    return replace(listing, count=len(groups), items=[_pair(group, sides) for group in groups], notes=notes)


def _files(items: list[Item], sides: Sequence[str]) -> list[File]:
    files = [(item, *side) for item in items if (side := _folder_side(item.name, sides))]
    if len({side for _, side, _ in files}) == 2:
        return files
    return [(item, *side) for item in items if (side := _word_side(item.name, sides))]


def _folder_side(path: str, sides: Sequence[str]) -> tuple[int, str] | None:
    """0 for an input or 1 for an output, and the path without that folder and the suffix. trainA counts as A."""
    *folders, stem = PurePosixPath(matching_name(path)).with_suffix("").parts
    sides = list(map(matching_name, sides))
    plain = list(map(_without_split, sides))
    for level, folder in enumerate(folders):
        rest = "/".join([*folders[:level], *folders[level + 1 :], stem])
        if folder in sides:
            return sides.index(folder), rest
        if _without_split(folder) in plain and plain[0] != plain[1]:
            return plain.index(_without_split(folder)), rest
    return None


def _word_side(path: str, sides: Sequence[str]) -> tuple[int, str] | None:
    """As `_folder_side`, for a word as in 1_LR.png or DIV2K_LR/1.png. The last part of the path with one decides."""
    parts = list(PurePosixPath(matching_name(path)).with_suffix("").parts)
    for level in reversed(range(len(parts))):
        for index in sorted((0, 1), key=lambda side: -len(sides[side])):  # img_mask before img
            word = rf"[ _.-]?(?<![^\W\d_]){re.escape(matching_name(sides[index]))}(?![^\W\d_])"  # between non-letters
            parts[level], count = re.subn(word, "", parts[level])
            if count:
                return index, "/".join(parts)
    return None


def _without_split(folder: str) -> str:
    split = split_name(folder)
    return split.rest if split and split.rest else folder


def _without_shared_ends(names: list[str]) -> dict[str, Words]:
    """Each name's words, without the first and last ones that most of the names have: 0001x4 becomes 1."""
    words = {name: _words(name) for name in names}
    for end, rest in [(-1, slice(None, -1)), (0, slice(1, None))]:
        sharing = list(words)
        while counts := Counter(words[name][end] for name in sharing if len(words[name]) > 1):
            word, count = counts.most_common(1)[0]
            if 2 * count <= len(words):
                break
            sharing = [name for name in sharing if len(words[name]) > 1 and words[name][end] == word]
            words |= {name: words[name][rest] for name in sharing}
    return words


def _words(name: str) -> Words:
    """Runs of letters, and numbers without their leading zeros."""
    return tuple(word.lstrip("0") for word in re.findall(r"\d+|[^\W\d_]+", name))


def _grouped(files: Iterable[tuple[Item, int, object]]) -> list[Partners]:
    partners: dict[object, Partners] = defaultdict(lambda: ([], []))
    for item, side, name in files:
        partners[name][side].append(item)
    return list(partners.values())


def _loosely_grouped(files: list[File]) -> list[Partners]:
    words = [_without_shared_ends([name for _, side, name in files if side == wanted]) for wanted in (0, 1)]
    return _grouped((item, side, words[side][name]) for item, side, name in files)


def _is_whole(partners: Partners) -> bool:
    return len(partners[0]) == len(partners[1]) == 1


def _pair(partners: Partners, sides: Sequence[str]) -> Item:
    """A pair that is not whole fails when it is opened, so that it is named and counted like any unreadable image."""
    inputs, outputs = partners
    if _is_whole(partners):
        return replace(inputs[0], partner=outputs[0].open)
    side, found = (sides[0], inputs) if len(inputs) != 1 else (sides[1], outputs)
    return Item((inputs or outputs)[0].name, partial(fail, f"{side} has {len(found) or 'no'} files of that name"))
