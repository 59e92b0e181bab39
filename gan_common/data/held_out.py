"""Keeping the images that are scored apart from those that train, by what they show and never by path or position."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gan_common._internal.messages import UserError, say
from gan_common.data.cache import Form, cached_images
from gan_common.data.image_set import ImageSet
from gan_common.data.sources.listing import Source

THUMBNAIL_SIDE = 16
NEARLY_ALL = 0.9  # a set of which more than this share is in another is a part of it, with a few strays

_FEWEST_TO_SCORE = 2
_FEW_PAIRS, _SHARE_OF_A_COMMON_PICTURE = 10, 0.05

# Compressing or resizing a photograph again moves its grey thumbnail less than this. Different pictures, even two
# MNIST digits, differ by 30 levels or more somewhere.
_MOST_LEVELS_IN_A_PIXEL = 12
_MOST_LEVELS_IN_THE_MEAN = 0.75
_MOST_LEVELS_IN_A_QUARTER = 2
_MOST_SHARE_OF_THE_CONTRAST = 0.1
_MOST_SHARE_OF_THE_SPREAD = 0.5  # for sets in which all pictures look alike
_BANDS = 16


@dataclass(frozen=True)
class Contents:
    """What each image or pair of a set shows, whatever its file's name and format, and whatever size it is read at."""

    keys: np.ndarray  # N x 1 hashes, or N x 2 for the inputs and the outputs of pairs
    greys: np.ndarray  # N x pixels of the grey thumbnails
    spread: float  # how many levels the whole set's thumbnails are from their mean

    @classmethod
    def of(cls, thumbnails: np.ndarray) -> "Contents":
        """From uint8, N x 3 x 16 x 16. A pair is twice as wide."""
        whole = _hashes(thumbnails)
        keys = whole[:, None]
        if thumbnails.shape[3] > THUMBNAIL_SIDE:
            keys = np.stack([_unless_common(_hashes(half), whole) for half in np.split(thumbnails, 2, axis=3)], axis=1)
        red, green, blue = (thumbnails[:, channel].astype(np.uint16) for channel in range(3))
        greys = ((77 * red + 150 * green + 29 * blue + 128) >> 8).astype(np.uint8).reshape(len(keys), -1)
        distinct = greys[np.unique(whole, return_index=True)[1]]
        return cls(keys, greys, float(np.sqrt(distinct.var(0, dtype=np.float32).mean())))

    def __getitem__(self, rows: np.ndarray) -> "Contents":
        return Contents(self.keys[rows], self.greys[rows], self.spread)

    def are_in(self, others: "Contents") -> np.ndarray:
        """For each, whether `others` have the same picture, or one that was only mirrored, compressed or resized."""
        found = np.zeros(len(self.keys), bool)
        for part in range(self.keys.shape[1]):
            found |= np.isin(self.keys[:, part], others.keys[:, part])
        if found.all():
            return found
        ours, rows = self._distinct()
        is_a_version = np.zeros(len(ours.keys), bool)
        for versions in ours._versions_of(others._distinct()[0]):  # noqa: SLF001 (our own class)
            is_a_version[versions] = True
        return found | is_a_version[rows]

    def first(self, count: int) -> np.ndarray:
        """The indices of some, picked by content."""
        return np.sort(np.argsort(self.keys[:, -1], kind="stable")[:count])

    def to_hold_out(self, share: float, most: int) -> np.ndarray:
        """The indices of about this share. Each picture's own hash decides, so a new picture moves no other.

        Only where that gives too few to score, or too many, does the limit move. A picture is passed over if its
        versions, which can't train either, would take too much from training.
        """
        keys, rows = np.unique(self.keys[:, -1], return_index=True)
        count = int((keys < np.uint64(share * 2**64)).sum())
        expected = round(share * len(keys))
        count = min(max(count, min(expected, _FEWEST_TO_SCORE)), 2 * expected, len(keys) - 1, most)
        distinct, chosen, withheld = self[rows], list[int](), set[int]()
        for row, versions in enumerate(distinct._versions_of(distinct[np.arange(count)])):  # noqa: SLF001
            new = {row, *versions.tolist()} - withheld
            if len(withheld) + len(new) <= (3 * count if chosen else len(keys) // 2):
                chosen.append(row)
                withheld |= new
        return np.flatnonzero(np.isin(self.keys[:, -1], keys[chosen]))

    def _distinct(self) -> tuple["Contents", np.ndarray]:
        """Each grey thumbnail once, and where each of all is among those."""
        _, first, rows = np.unique(_hashes(self.greys), return_index=True, return_inverse=True)
        return self[first], rows

    def _versions_of(self, others: "Contents") -> Iterator[np.ndarray]:
        """For each of `others`, the indices of ours that look like it or like its mirror image, as training flips."""
        from scipy.spatial import KDTree

        tree, spread = KDTree(_means(self.greys, _BANDS)), max(self.spread, others.spread)
        for grey in others.greys:
            most = min(_MOST_SHARE_OF_THE_CONTRAST * grey.std(), _MOST_SHARE_OF_THE_SPREAD * spread)
            both_ways = np.stack([grey, grey.reshape(-1, THUMBNAIL_SIDE)[:, ::-1].ravel()])
            # Pictures are at least as far apart as the means of their bands, so the tree leaves few to compare.
            near = tree.query_ball_point(_means(both_ways, _BANDS), most * np.sqrt(_BANDS))
            found = [np.empty(0, int)]
            for picture, rows in zip(both_ways, near, strict=True):
                if rows:
                    found.append(np.array(rows)[_are_small(self.greys[rows] - picture.astype(np.int32), most)])
            yield np.concatenate(found)


def thumbnails_of(source: Source, parts: int = 1) -> tuple[np.ndarray, list[str]]:
    """Thumbnails of all the images that can be read, and their names. `parts` is 2 for pairs."""
    form = Form((THUMBNAIL_SIDE, parts * THUMBNAIL_SIDE), 3, is_for_comparing=True)
    thumbnails, _, entry = cached_images(source, form, max_unreadable=1)
    return thumbnails, entry.names


def contents_of(data: ImageSet, source: Source, parts: int = 1) -> Contents:
    """`source` is decoded again as thumbnails, so that what is held out never depends on the size or the channels."""
    thumbnails, names = thumbnails_of(source, parts)
    return Contents.of(thumbnails[rows_with_names(source.name, data.names, names)])


def stay_in_training(name: str, contents: Contents, test: Contents) -> np.ndarray:
    """Which images train: those that are no test images, or all if the test images are nearly the whole set."""
    is_test = contents.are_in(test)
    if is_test.mean() > NEARLY_ALL:
        say(f"The images of {name} are among those of --target-test, and they still train.")
        return np.ones(len(is_test), bool)
    if is_test.any():
        say(f"{is_test.sum():,} image(s) of {name} do not train, because --target-test has them too.")
    return ~is_test


def can_be_scored(name: str, test: Contents, sources: Sequence[Contents]) -> np.ndarray:
    """Which test images are not among those that train with their labels."""
    is_taught = np.zeros(len(test.keys), bool)
    for trained in sources:
        is_taught |= test.are_in(trained[trained.are_in(test)])
    if is_taught.any():
        say(f"{is_taught.sum():,} image(s) of {name} are not scored, because a source trains on them.")
    return ~is_taught


def _are_small(gaps: np.ndarray, most_on_average: float) -> np.ndarray:
    """Whether each row of differences between two thumbnails is small enough for them to be one picture."""
    return (
        (np.abs(gaps).max(1) <= _MOST_LEVELS_IN_A_PIXEL)
        & (np.abs(gaps.mean(1)) <= _MOST_LEVELS_IN_THE_MEAN)
        & (np.abs(_means(gaps, 4)).max(1) <= _MOST_LEVELS_IN_A_QUARTER)
        & (np.sqrt(np.square(gaps).mean(1)) < most_on_average)
    )


def _hashes(pictures: np.ndarray) -> np.ndarray:
    digests = b"".join(hashlib.sha256(picture.tobytes()).digest()[:8] for picture in np.asarray(pictures))
    return np.frombuffer(digests, "<u8")


def _unless_common(halves: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A picture that many pairs share, such as an empty mask, does not link them. Each pair's hash stands in."""
    of_distinct_pairs = halves[np.unique(pairs, return_index=True)[1]]
    keys, counts = np.unique(of_distinct_pairs, return_counts=True)
    most = max(_FEW_PAIRS, _SHARE_OF_A_COMMON_PICTURE * len(of_distinct_pairs))
    common = keys[(counts > most) | ((counts == len(of_distinct_pairs)) & (counts > 1))]
    return np.where(np.isin(halves, common), pairs, halves)


def _means(greys: np.ndarray, parts: int) -> np.ndarray:
    """The means of each picture's horizontal bands."""
    return greys.reshape(len(greys), parts, greys.shape[1] // parts).mean(2)


def rows_with_names(source: str, wanted: list[str], names: list[str]) -> list[int]:
    """Both are in the source's order, and `wanted` may lack some. Rows of a table may share a name."""
    remaining = enumerate(names)
    rows = [next((row for row, found in remaining if found == name), -1) for name in wanted]
    if -1 in rows:
        raise UserError(f"{source} changed while it was being read. Run the command again.")
    return rows
