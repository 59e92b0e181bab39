"""What every kind of source is turned into: a sequence of named images with labels, and how names compare."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from gan_common._internal.display import waiting
from gan_common._internal.messages import UserError, some_of

NO_LABEL_FILE = "none"  # as --label-file, it turns tables off
ALL_SPLITS = "all"  # as --split, it reads every image of a folder or an archive

ARRAY_SUFFIXES = (".npy", ".npz")
LIST_SUFFIXES = (".txt", ".list")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")

_DIGITS = re.compile(r"\d+")
_LOOK_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "-1"}


@dataclass(frozen=True)
class Selection:
    """Which part of a source to read. None lets the source decide."""

    split: str | None = None
    data_config: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    embedding_column: str | None = None
    prefer_test: bool = False
    label_file: str | None = None
    encoding: str | None = None
    partner_column: str | None = None  # a second column of images: each row is then one item, with a `partner`
    every_file: bool = False  # of a folder or an archive, whatever its split, unless `split` names one
    class_depth: int | None = None
    captions: bool = False
    caption_column: str | None = None

    @property
    def takes_all(self) -> bool:
        return self.split == ALL_SPLITS or (self.every_file and not self.split)

    @property
    def names_a_column(self) -> bool:
        return bool(self.image_column or self.label_column or self.embedding_column or self.caption_column)


@dataclass(frozen=True, slots=True)
class Item:
    name: str
    open: Callable[[], Image.Image]
    label: str | None = None
    condition: object = None  # its embedding or its caption, as the table has it
    partner: Callable[[], Image.Image] | None = None
    reread: Callable[[], "Item"] | None = None  # a table's row holds its files' bytes, so keep this in its place


@dataclass
class Listing:
    count: int
    items: Iterable[Item]
    classes: list[str] | None = None  # where the source declares them, in its order
    notes: list[str] = field(default_factory=list)  # choices made and files left out, for the summary
    label_notes: list[str] = field(default_factory=list)  # where the labels come from, or why there are none
    doubt: str = ""  # two readings of the classes, between which a script that needs them must choose
    label_column: str | None = None  # that the labels were read from, unless it is declared to hold classes
    # Files that a table points to, with their stamps, known once the items have been read.
    outside_files: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """`identity` is quick to find and changes whenever the content does. `read` is called only if it has."""

    name: str  # as the user gave it
    selection: Selection
    identity: object
    read: Callable[[], Listing]
    path: Path | None = None
    variant: tuple[object, ...] = ()  # tells apart the sources that are made from the same files
    join: Callable[..., Image.Image] | None = None  # for pairs: one picture, from an item and a Converter for each side

    def read_images(self) -> Listing:
        """As `read`, but a source without images is refused."""
        with waiting("Finding the splits and the labels"):
            listing = self.read()
        if not listing.count:
            found = "".join(f"\n  {note}" for note in listing.notes)
            raise UserError(f"There are no images in {self.name}, such as .jpg, .png or .webp files.{found}")
        return listing


def fail(problem: str) -> Image.Image:
    """Stands in for opening an image that is missing, so that it is named and counted like any unreadable one."""
    raise ValueError(problem)


def natural_key(path: str) -> tuple[str, str]:
    """Orders 2 before 10, whatever the letter case. It is one string, so that a million paths sort in little memory."""
    return _DIGITS.sub(_length_first, path.casefold().replace("/", "\0")), path


def _length_first(digits: re.Match[str]) -> str:
    number = str(int(digits[0]))
    return f"\1{chr(len(number))}{number}"


def matching_name(name: str) -> str:
    """The form in which class names are compared, so that macOS's `café` is the same as Linux's.

    It is always valid Unicode: a byte that is not UTF-8 is written as its escape. Letter case is kept.

    Args:
        name: The name of a class, from any source, run or command line.
    """
    return unicodedata.normalize("NFC", valid_text(name))


def valid_text(name: str) -> str:
    """Python keeps a file name's undecodable bytes as lone surrogates, which can't be printed or saved."""
    try:
        return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:  # half of a pair, which JSON can hold
        return name.encode(errors="backslashreplace").decode()


def decoded_name(name: str, encoding: str | None) -> str:
    """A file's name that is not UTF-8, read in the encoding that --encoding names."""
    if encoding and valid_text(name) != name:
        with suppress(UnicodeError):
            return name.encode(errors="surrogateescape").decode(encoding)
    return name


def distinct_classes(names: Iterable[str]) -> list[str]:
    """In natural order, each in the spelling that came first."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(matching_name(name), name)
    return sorted(spellings.values(), key=natural_key)


def doubts_about_classes(classes: list[str]) -> list[str]:
    """Notes on names that are probably not classes of their own. They stay classes, because labels are text."""
    groups: dict[str | float, list[str]] = defaultdict(list)
    for name in classes:
        groups[_number_or_words(name)].append(name)
    missing = [name for name in classes if name.casefold() in _LOOK_MISSING and set(classes) != {"-1", "1"}]
    alike = [" and ".join(map(repr, names)) for names in groups.values() if len(names) > 1]
    notes = []
    if missing:
        notes.append(
            f"some labels look missing, but count as classes: {some_of(missing, 5)}; an empty cell is no label"
        )
    if alike:
        notes.append(f"some labels look alike, but count as different classes: {some_of(alike, 5)}")
    return notes


def _number_or_words(name: str) -> str | float:
    words = " ".join(matching_name(name).casefold().replace("_", " ").split())
    try:
        return float(words)
    except ValueError:
        return words
