"""Frees memory twice through ctypes, which lets go of the GIL for each call."""

import ctypes
import sys

cuda = ctypes.CDLL(sys.argv[1])
cuda.cuInit(0)


def größe():
    address = ctypes.c_uint64()
    cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(100))
    return address


def 釋放(addresses):
    yield from map(cuda.cuMemFree_v2, addresses)


list(釋放([größe()] * 2))
