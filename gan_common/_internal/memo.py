"""One cache for all that is small and slow to compute, such as features. Decoded images have files of their own."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

from gan_common._internal.files import WriteError, cache_folder
from gan_common._internal.messages import first_line, warn

MOST_BYTES = 2 * 10**9

_SIZE = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_DROP_THE_OLDER_HALF = "DELETE FROM memo WHERE rowid < (SELECT (min(rowid) + max(rowid) + 1) / 2 FROM memo)"


def recall(keys: Iterable[str]) -> dict[str, bytes]:
    """The values of those keys that are cached."""
    try:
        with _database() as database:
            return dict(row for key in keys for row in database.execute("SELECT * FROM memo WHERE key = ?", [key]))
    except (sqlite3.Error, WriteError):
        return {}  # the writing that follows says why


def remember(values: Mapping[str, bytes]) -> None:
    """A cache that can't be written costs only time."""
    try:
        with _database() as database:
            if database.execute(_SIZE).fetchone()[0] > MOST_BYTES:
                database.execute(_DROP_THE_OLDER_HALF)
            database.executemany("INSERT OR REPLACE INTO memo VALUES (?, ?)", values.items())
    except (sqlite3.Error, WriteError, OverflowError) as error:
        warn(
            f"Some features are not cached: {first_line(error)}\nIf that lasts, delete features/memo.sqlite.", once=True
        )


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(cache_folder("features") / "memo.sqlite", timeout=60)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, value BLOB)")
        yield database
