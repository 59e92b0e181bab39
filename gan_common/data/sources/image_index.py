"""Finding the image that a table's cell stands for, whether the cell is a path or only an id."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from gan_common.data.sources.names import decoded_name, matching_name
from gan_common.data.sources.splits import split_name


class ImageIndex:
    def __init__(self, images: Sequence[str], absolute_prefix: str, encoding: str | None) -> None:
        self._absolute_prefix = absolute_prefix
        self._exact = set(images)
        self._loose = {_loosely(decoded_name(name, encoding)): name for name in images}
        self._endings: dict[int, dict[str, list[str]]] = {}  # by their number of parts

    def at_path(self, written: str, folder: str) -> str | None:
        """The image at a path that is absolute, or relative to `folder`."""
        name = posixpath.normpath(posixpath.join(folder, written)).removeprefix(self._absolute_prefix)
        return name if name in self._exact else self._loose.get(_loosely(name))

    def ending_in(self, written: str) -> list[str]:
        """The images whose paths end so, with or without their extension."""
        ending = _loosely(posixpath.normpath(written))
        parts = ending.count("/") + 1
        if parts not in self._endings:
            self._endings[parts] = defaultdict(list)
            for name in self._exact:
                last = "/".join(_loosely(self._absolute_prefix + name).split("/")[-parts:])
                self._endings[parts][last].append(name)
                self._endings[parts][posixpath.splitext(last)[0]].append(name)
        return self._endings[parts].get(ending, [])

    def with_id(self, written: str, below: str, role: str) -> str | None:
        """The one image with this id. Splits often number their images alike, and then `role` says whose it is."""
        candidates = [name for name in self.ending_in(written) if name.startswith(below)]
        if len(candidates) > 1:
            candidates = [name for name in candidates if split_role(posixpath.dirname(name)) == role]
        return candidates[0] if len(candidates) == 1 else None


def split_role(path: str) -> str | None:
    """What the first part of a path that names a split says it is for."""
    return next((each.role for each in map(split_name, path.split("/")) if each), None)


def _loosely(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return matching_name(name).casefold()
