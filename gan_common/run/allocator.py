"""Keeping the memory that one step frees for the next step, on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_KEPT_BLOCK = 32 * 2**20  # the most that glibc allows
_MOST_KEPT = 2**30


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, which must then map and zero them again in the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
