"""Keeping freed memory for the next step."""

import ctypes
import os
import platform

# Of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_MOST_CORES = 8
# An aligned block often cannot reuse the place of its twin, so several of each size pile up.
_LARGEST_KEPT = 256 << 20


def keep_freed_memory() -> None:
    """Call it before any thread starts.

    glibc hands large blocks back to the kernel, which then clears them again for every step on a
    CPU. Only its first arena can keep them, and many cores would queue for that one.
    """
    if platform.libc_ver()[0] == "glibc" and len(os.sched_getaffinity(0)) <= _MOST_CORES:
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # glibc refuses it before 2.35.
            mallopt(_TRIM_THRESHOLD, 4 * _LARGEST_KEPT)
            mallopt(_ARENA_MAX, 1)
