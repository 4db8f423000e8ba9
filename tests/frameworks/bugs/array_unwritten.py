# A kernel sums an array of which only a part was written, in a block that has been used before.
#
# needs: jax cupy
# each: cupy jax
# flags: --uninitialised
# finding: uninitialised-read of 4 bytes
# says: 4096-byte allocation
# checked: some

import sys

from arrays import BUG

COUNT = 1000 if BUG else 1024


def with_cupy():
    import cupy

    cupy.ones(1024, cupy.float32)
    values = cupy.empty(1024, cupy.float32)
    values[:COUNT] = 1
    return values * 2


def with_jax():
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    def kernel(out):
        triton.store(out, jnp.ones(1024, jnp.float32), mask=jnp.arange(1024) < COUNT)

    jnp.ones(1024, jnp.float32).block_until_ready()
    shape = jax.ShapeDtypeStruct((1024,), jnp.float32)
    return pallas.pallas_call(kernel, shape, compiler_params=triton.CompilerParams())() * 2


print(globals()[f"with_{sys.argv[1]}"]().sum())
