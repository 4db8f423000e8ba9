"""Adapts CuPy, Numba and JAX as they are imported.

The runtime sets EXACT unless in guard mode.

Machine code that is built with line information holds its own PTX, so each compiler is asked for
that. The request becomes part of the library's cache key, so no older kernel is used in its place.
"""

from __future__ import annotations

import functools
import os
import sys

# Spares each program the import of `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    Change = Callable[[Any], None]

# CuPy rounds each block up to a multiple of this.
CUPY_UNIT = 512
# A larger allocation has its memory to itself, and so can be a segment.
LARGEST_SMALL = 1 << 20


def cupy_compiler(module: Any) -> None:
    compile_cached = module._compile_with_cache_cuda

    @functools.wraps(compile_cached)
    def with_lines(source: str, options: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        # The last two hold the PTX as well, and a second request would only bring a warning.
        given = {"-lineinfo", "--generate-line-info", "-G", "--device-debug"} & set(options)
        options = options if given else (*options, "--generate-line-info")
        return compile_cached(source, options, *args, **kwargs)

    module._compile_with_cache_cuda = with_lines


def runtime_functions() -> list[Any]:
    """Those of `cupy.rs`: take_block, return_block, plan, lend and end."""
    import ctypes

    # The second may wait for the GPU, so these let the GIL go. The rest keep it, and so keep to
    # the order of the pool's own calls.
    runtime, word = ctypes.CDLL(None), ctypes.c_uint64
    take, give_back = runtime.gpusafe_take_block, runtime.gpusafe_return_block
    take.argtypes, take.restype, give_back.argtypes = (word,), word, (word, word, ctypes.c_int)
    method, new = runtime.gpusafe_array_method, ctypes.PyDLL(None).PyCFunction_NewEx
    method.argtypes, method.restype = (word,), word
    new.argtypes, new.restype = (word,) * 3, ctypes.py_object
    methods = [method(index) for index in range(3)]
    if not all(methods):
        raise RuntimeError("this interpreter lacks CPython's functions")
    return [take, give_back, *(new(address, 0, 0) for address in methods)]


def cupy_pool(cuda: Any, functions: Sequence[Any] = ()) -> None:
    """Makes device pools, the default among them, hand out the addresses that the runtime gives."""
    import collections

    take_block, return_block, plan, lend, end = functions or runtime_functions()
    pool, pointer_to, unowned = cuda.MemoryPool, cuda.MemoryPointer, cuda.UnownedMemory
    current_device, current_stream = cuda.runtime.getDevice, cuda.get_current_stream

    class SmallBlock:
        """Holds memory of the runtime's for as long as a pool does."""

        def __init__(self, start: int, size: int, device: int) -> None:
            self.place = start, size, device

        def __del__(self) -> None:
            return_block(*self.place)

    def allocate(size: int) -> Any:
        # Freeing nothing makes the context, if this thread has none yet.
        is_small = size <= LARGEST_SMALL
        start = is_small and (take_block(size) or cuda.runtime.free(0) or take_block(size))
        if not start:
            return pointer_to(cuda.Memory(size), 0)
        device = current_device()
        return pointer_to(unowned(start, size, SmallBlock(start, size, device), device), 0)

    class UnownedMemory(unowned):  # type: ignore[misc, valid-type]
        """An array's memory. Its owner holds the pool's block."""

        __slots__ = ()

        def __del__(self) -> None:
            end(self.ptr)

    class PaddedBlock:
        """Counts the `extra` bytes of a block for as long as it holds that."""

        def __init__(self, block: Any, extra: int, padding: dict[int, int]) -> None:
            self.block, self.extra, self.padding = block, extra, padding
            padding[block.device_id] += extra

        def __del__(self) -> None:
            self.padding[self.block.device_id] -= self.extra

    class MemoryPool(pool):  # type: ignore[misc, valid-type]
        __doc__, __module__, __qualname__ = pool.__doc__, cuda.__name__, "MemoryPool"
        _plain = False

        def __init__(self, allocator: Any = None) -> None:
            super().__init__(allocator or allocate)
            # CuPy knows managed memory by its class, which an array's own would hide.
            self._plain = allocator is None
            # For each device, the bytes that live arrays hold only for their guard pages.
            self._padding: dict[int, int] = collections.defaultdict(int)

        def _padded(self, size: int, padded: int) -> tuple[Any, int]:
            # A program that fits its limit, or the GPU, must go on fitting it.
            if not pool.get_limit(self):
                try:
                    return pool.malloc(self, padded), padded
                except (MemoryError, OverflowError):
                    pass
            return pool.malloc(self, size), size

        def malloc(self, size: int) -> Any:
            if not (self._plain and size > 0):
                return pool.malloc(self, size)
            # Asking for the stream also starts the runtime.
            size, stream = int(size), current_stream().ptr
            rounded, guarded = size + -size % CUPY_UNIT, plan(size, stream)
            if guarded:
                block, guarded = self._padded(size, guarded)
                owner = PaddedBlock(block, block.mem.size - rounded, self._padding)
            else:
                owner = block = pool.malloc(self, size)
            device = block.device_id
            address = lend(block.ptr, size, guarded, device, stream)
            if not address:
                return pointer_to(cuda.Memory(size), 0)
            return pointer_to(UnownedMemory(address, rounded, owner, device), 0)

        def used_bytes(self) -> int:
            return int(pool.used_bytes(self) - self._padding[current_device()])

        def total_bytes(self) -> int:
            return int(pool.total_bytes(self) - self._padding[current_device()])

    cuda.MemoryPool = MemoryPool


def numba_linker(driver: Any) -> None:
    # Older versions link through the driver, where the runtime sees their PTX.
    if not hasattr(driver, "_Linker"):
        return
    start = driver._Linker.__init__

    @functools.wraps(start)
    def with_lines(linker: Any, *args: Any, **kwargs: Any) -> None:
        start(linker, *args, **kwargs)
        linker.lineinfo = True

    driver._Linker.__init__ = with_lines


def numba_cache(codegen: Any) -> None:
    key = codegen.JITCUDACodegen.magic_tuple
    codegen.JITCUDACodegen.magic_tuple = lambda self: (*key(self), "lineinfo")


# XLA_FLAGS would reach child processes and TensorFlow, whose XLA aborts at a flag that it lacks.
def jax_compiler(_plugin: Any) -> None:
    from jax._src import compiler
    from jaxlib.version import __version_info__ as version

    if version < (0, 6):
        raise RuntimeError("JAX 0.6 or later is needed")
    name, make_options = "xla_gpu_generate_line_info", compiler.get_compile_options

    @functools.wraps(make_options)
    def with_lines(*args: Any, **kwargs: Any) -> Any:
        options = make_options(*args, **kwargs)
        if name not in os.environ.get("XLA_FLAGS", ""):
            overrides = dict(options.env_option_overrides)
            options.env_option_overrides = list({name: True, **overrides}.items())
        return options

    compiler.get_compile_options = with_lines


JAX_PLUGINS = ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13")
FOR_BOUNDS: list[tuple[str, Change]] = [("cupy.cuda", cupy_pool)]
FOR_PTX: list[tuple[str, Change]] = [
    ("cupy.cuda.compiler", cupy_compiler),
    ("numba.cuda.cudadrv.driver", numba_linker),
    ("numba.cuda.codegen", numba_cache),
    *((name, jax_compiler) for name in JAX_PLUGINS),
]


def warn(message: str) -> None:
    """If nobody reads it, SIGPIPE dies with the thread, and no buffer is left to fail at exit."""
    import contextlib
    import signal
    import threading

    def write() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        line = f"=={os.getpid()}== WARNING: gpusafe: {message}\n"
        with contextlib.suppress(OSError):
            os.write(2, line.encode(errors="replace"))

    writer = threading.Thread(target=write)
    with contextlib.suppress(RuntimeError):  # No thread can be had, and the import must go on.
        writer.start()
        writer.join()


class Adapter:
    """A finder that finds nothing itself, but adapts some modules once they have run."""

    def __init__(self, changes: Iterable[tuple[str, Change]]) -> None:
        self.changes: dict[str, list[Change]] = {}
        for name, change in changes:
            self.changes.setdefault(name, []).append(change)
        # Numba's finder, like this one, asks all the others.
        self.searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name not in self.changes or name in self.searching:
            return None
        self.searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.searching.discard(name)
        # Only such a loader is the module's own, and so may be changed.
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:
            loader.exec_module = functools.partial(self.run_and_adapt, loader.exec_module, name)
        return spec

    def run_and_adapt(self, run: Change, name: str, module: Any) -> None:
        run(module)
        for change in self.changes.pop(name, ()):
            try:
                change(module)
            except Exception as error:  # Another version must still run, with fewer checks.
                warn(f"cannot adapt this version of {name}: {error!r}")


sys.meta_path.insert(0, Adapter(FOR_BOUNDS + (FOR_PTX if globals()["EXACT"] else [])))
