"""What the tests of CuPy, Numba and JAX share. It spares them the import of PyTorch."""

import hashlib
import sys

import numpy as np

BUG = sys.argv[-1] != "fixed"
# numba-cuda 0.30 refers to this name, which NumPy 2.5 has dropped.
np.row_stack = np.vstack
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.uniform(0.1, 0.9, shape).astype(np.float32)


def show(name, result):
    """Prints a short hash of every bit of an array, or of each of several."""
    hasher = hashlib.sha256()
    for part in result if isinstance(result, (tuple, list)) else [result]:
        hasher.update(np.asarray(part.get() if hasattr(part, "get") else part).tobytes())
    print(name, hasher.hexdigest()[:12])


def fill_with_cupy(address, threads):
    """Stores a `float` for each thread, from `address` on, by a kernel of CuPy's."""
    import cupy

    source = 'extern "C" __global__ void fill(float *out) {\n out[threadIdx.x] = 1;\n}'
    cupy.RawKernel(source, "fill")((1,), (threads,), (np.uint64(address),))
    cupy.cuda.Device().synchronize()
