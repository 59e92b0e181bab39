"""Finding what has a row for each sample in a loader's batch, whatever its structure."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gan_common._internal.messages import UserError

_PLAIN = int | float | str | bytes | np.generic | None


def map_columns(function: Callable[[Any], Any], value: Any, rows: int) -> Any:
    """The same structure, with `function` of each tensor, array or list that has a row for each sample."""
    if _is_a_column(value, rows):
        return function(value)
    if isinstance(value, _PLAIN) or getattr(value, "ndim", None) == 0:
        return value
    if isinstance(value, Mapping):
        parts: Any = {key: map_columns(function, part, rows) for key, part in value.items()}
        return type(value)(parts)  # type: ignore[call-arg]
    if isinstance(value, list | tuple):
        parts = [map_columns(function, part, rows) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if not hasattr(value, "shape") and hasattr(value, "__dict__"):
        vars(twin := copy.copy(value)).update(map_columns(function, vars(value), rows))
        return twin
    raise cannot_cut(value, rows)


def columns_of(value: Any, rows: int) -> list[Any]:
    columns: list[Any] = []
    map_columns(lambda column: columns.append(column) or column, value, rows)  # type: ignore[func-returns-value]
    return columns


def first_array(value: Any) -> Tensor | np.ndarray | None:
    if isinstance(value, Tensor | np.ndarray):
        return value if value.ndim else None
    parts = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
    arrays = map(first_array, parts.values() if isinstance(parts, Mapping) else parts)
    return next((array for array in arrays if array is not None), None)


def cannot_cut(value: Any, rows: int) -> UserError:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return UserError(
        f"A batch of {rows} samples holds a {type(value).__name__}{shape}, which can't be cut into groups.\n"
        "Keep the samples on the first axis, as pad_sequence does with batch_first=True, and pack or transpose them "
        "in the loop."
    )


def _is_a_column(value: Any, rows: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[:1] == (rows,)
    # In a batch of two, [images, labels] is as long as a column.
    return isinstance(value, list | tuple) and len(value) == rows and not _holds_columns(value, rows)


def _holds_columns(value: Any, rows: int) -> bool:
    if not isinstance(value, list | tuple | Mapping):
        return False
    parts = value.values() if isinstance(value, Mapping) else value
    return all(_is_a_column(part, rows) or _holds_columns(part, rows) for part in parts)
