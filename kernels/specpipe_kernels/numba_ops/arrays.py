"""Converts a struct of tensors to the same struct of NumPy arrays, without a copy."""

from typing import Any

_MAX_CACHED_VIEWS = 64
_views: dict[int, tuple[Any, Any]] = {}  # keyed by id(struct); the reference to the struct prevents reuse of its id


def as_arrays(struct: Any) -> Any:
    return struct._make([tensor.numpy() for tensor in struct])


def as_cached_arrays(struct: Any) -> Any:
    """Cache the conversion of a struct that every round reuses: it takes longer than most kernels."""
    entry = _views.get(id(struct))
    if entry is None:
        if len(_views) >= _MAX_CACHED_VIEWS:
            _views.clear()
        entry = _views[id(struct)] = struct, as_arrays(struct)
    return entry[1]
