"""Keeping freed memory for the next step."""

import ctypes
import os
import platform

# Of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_MOST_CORES = 8


def keep_freed_memory() -> None:
    """Call it before any thread starts.

    glibc hands large blocks back to the kernel, which then clears them again for every step on a
    CPU. Only its first arena can keep them, and many cores would queue for that one.
    """
    if platform.libc_ver()[0] == "glibc" and len(os.sched_getaffinity(0)) <= _MOST_CORES:
        for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
