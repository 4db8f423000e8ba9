"""Calls the functions that the adapter has for CuPy, and then copies into a freed array."""

import ctypes
import runpy
import sys

cuda, adapter = ctypes.CDLL(sys.argv[1]), runpy.run_path(sys.argv[2], {"EXACT": True})
take_block, return_block, plan, lend, end = adapter["runtime_functions"]()
assert (take_block(512), plan(400, 0), lend(7, 400, 0, 0, 0)) == (0, 0, 7)
assert cuda.cuInit(0) == 0


def clear(address):
    return cuda.cuMemsetD8_v2(ctypes.c_uint64(address), 0, ctypes.c_size_t(400))


block = take_block(512)
stale = lend(block, 400, 0, 0, 0)
end(stale)
later = lend(block, 400, 0, 0, 0)
print(clear(later), later != stale, flush=True)
clear(stale)
