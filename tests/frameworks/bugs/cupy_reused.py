# A kernel is given the address of an array whose bytes CuPy's pool has handed out again.
#
# needs: cupy
# each: 100 1000000
# finding: use-after-free write of 4 bytes
# at: made freed bug
# says: CuPy

import sys

import cupy

from arrays import BUG, fill_with_cupy

# The last of these is past the first arrays, which have guard pages.
for _ in range(100):
    values = cupy.empty(int(sys.argv[1]), cupy.float32)  # <- made
    address = values.data.ptr
    del values  # <- freed
later = [cupy.empty(int(sys.argv[1]), cupy.float32) for _ in range(3)]
fill_with_cupy(address if BUG else later[0].data.ptr, 100)  # <- bug
