"""A clean start for measuring memory."""

import ctypes


def release_free_heap() -> None:
    """Or memory that is free but still resident would hide some of what is measured next."""
    ctypes.CDLL(None).malloc_trim(0)
