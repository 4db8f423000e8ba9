# CuPy's pool with threads, streams, graphs and limits; Numba kernels with shared and local arrays;
# training in JAX, with its tuning and its graphs; biased pointers to its arrays.
#
# needs: cupy
# args: pool
# checked: some
#
# case: guard
# needs: cupy
# args: pool
# flags: --mode guard
# checked: none
#
# case: numba
# needs: numba_cuda
# args: kernels
#
# case: jax
# needs: jax
# args: training
# extra-seconds: 30
# checked: some
#
# case: jax-chunks
# needs: jax cupy
# args: chunks
# checked: some

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from arrays import noise, show


def pool():
    import cupy

    def recycle(seed):
        with cupy.cuda.Stream(non_blocking=seed % 2):
            sizes = (1 + (seed * 7919 + step * 613) % 3000 for step in range(50))
            return [float((cupy.ones(size) + 1)[-1]) for size in sizes]

    default = cupy.get_default_memory_pool()
    values = cupy.asarray(noise(1001))
    view = values[500:]
    del values
    show("view", view + 1)
    print(default.used_bytes(), view.data.mem.size)
    assert default.used_bytes() + default.free_bytes() == default.total_bytes()
    with ThreadPoolExecutor(4) as threads:
        print(sum(map(sum, threads.map(recycle, range(8)))))

    # The graph's temporary arrays go back to the pool, and are used again within it.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        ((view + 1) + 1)[:77] + 1
        stream.begin_capture()
        result = ((view + 1) + 1)[:77] + 1
        graph = stream.end_capture()
        graph.launch()
        show("graph", result)

    # A pool that is set aside for a graph keeps the bytes of the arrays that it has taken back.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.using_allocator((aside := cupy.cuda.MemoryPool()).malloc):
            inputs = [cupy.full(size, 2.0) for size in [99] * 80 + [1 << 18]]
        inputs[0] + 1
        stream.begin_capture()
        results = [part + 1 for part in inputs]
        graph = stream.end_capture()
        del inputs
        graph.launch()
        show("kept", results)
    aside.free_all_blocks()
    print(aside.total_bytes())

    # Arrays can be shared, asked about, and given to NVIDIA's libraries.
    for size in [100] * 3 + [1 << 20] * 3:
        values = cupy.asarray(noise(size))
        cupy.cuda.runtime.ipcGetMemHandle(values.data.ptr)
        print(cupy.cuda.runtime.pointerGetAttributes(values.data.ptr).type)
        show("libraries", [cupy.fft.rfft(values), cupy.sort(values), values @ values])

    # As much fits under a limit as natively.
    limited = cupy.cuda.MemoryPool()
    limited.set_limit(size=1 << 20)
    blocks = [limited.malloc(1 << 10) for _ in range(1 << 10)]
    print(len(blocks), limited.used_bytes(), limited.total_bytes())

    default.free_all_blocks()
    default.set_limit(size=1 << 20)
    try:
        cupy.empty(1 << 20)
    except cupy.cuda.memory.OutOfMemoryError:
        print("refused")
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
    managed = cupy.ones(10) + 1
    print(managed.__dlpack_device__(), managed.get())


def kernels():
    from numba import cuda, float32

    for lto in True, False:

        @cuda.jit(lto=lto)
        def smooth(image, out, total):
            row, window = cuda.shared.array(53, float32), cuda.local.array(3, float32)
            y, x = cuda.blockIdx.x, cuda.threadIdx.x
            row[x] = image[y, x]
            cuda.syncthreads()
            for tap in range(3):
                window[(tap + x) % 3] = row[min(max(x + tap - 1, 0), 52)]
            out[y, x] = window[x % 3] * 0.3 + window[(x + 1) % 3] * image[-1 - y, -1]
            cuda.atomic.add(total, y % 5, 1)

        total = cuda.to_device(np.zeros(5, np.int32))
        columns = cuda.device_array((37, 53), np.float32, order="F")
        smooth[37, 53](cuda.to_device(noise(37, 53)), columns, total)
        show("smooth", [columns.copy_to_host(), total.copy_to_host()])


def training():
    import jax
    import jax.numpy as jnp

    def loss(weights, x):
        hidden, _ = jax.lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, weights)
        return jnp.square(hidden - x).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(weights, x, key):
        noisy = x + jax.random.normal(key, x.shape) / 100
        return weights - jax.grad(loss)(weights, noisy)

    weights, x = jnp.asarray((noise(3, 77, 77) - 0.5) / 2), jnp.asarray(noise(33, 77) - 0.5)
    before = jax.jit(loss)(weights, x)
    for seed in range(200):
        weights = step(weights, x, np.array([0, seed], np.uint32))
    # XLA picks among kernels by timing them, so the last digits vary from run to run.
    print(f"{before:.2f}", jax.jit(loss)(weights, x) < before / 4)
    print(jax.devices()[0].memory_stats()["bytes_limit"] > 0, os.environ.get("XLA_FLAGS"))


def chunks():
    import cupy
    import jax.numpy as jnp

    body = "int thread = threadIdx.x; all[first + thread] = thread;"
    source = f'extern "C" __global__ void number(int *all, int first) {{ {body} }}'
    number = cupy.RawKernel(source, "number")
    parts = [jnp.full(size, -1).block_until_ready() for size in [100, 256] * 20]
    # Each pointer is the very start of the lowest array.
    lowest = min(part.unsafe_buffer_pointer() for part in parts)
    for part in parts:
        first = (part.unsafe_buffer_pointer() - lowest) // 4
        number((1,), (part.size,), (np.uint64(lowest), np.int32(first)))
    cupy.cuda.Device().synchronize()
    show("chunks", parts)


{"pool": pool, "kernels": kernels, "training": training, "chunks": chunks}[sys.argv[1]]()
