"""Settings of glibc's malloc, from which XLA's CPU kernels allocate scratch space on every call."""

import ctypes
import platform

M_MXFAST, M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = 1, -1, -2, -3


def configure_allocator() -> None:
    """Keeps freed buffers in the heap, so that reusing them causes no page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Fast bins retain the fragments that aligning a buffer leaves, which prevents its reuse.
        mallopt(M_MXFAST, 0)
        mallopt(M_TRIM_THRESHOLD, 64 << 20)
        mallopt(M_TOP_PAD, 64 << 20)
        mallopt(M_MMAP_THRESHOLD, 16 << 20)
