# Another library's kernel runs past a JAX array, which natively lies inside one great block.
#
# needs: jax cupy
# flags: --arrays
# finding: out-of-bounds write of 4 bytes
# at: bug
# says: 0 bytes after a 400-byte allocation

import jax.numpy as jnp

from arrays import BUG, fill_with_cupy, noise

values = jnp.sin(jnp.asarray(noise(100))).block_until_ready()
fill_with_cupy(values.unsafe_buffer_pointer(), 100 + BUG)  # <- bug
