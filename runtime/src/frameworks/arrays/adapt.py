"""Adapts CuPy, Numba and JAX as they are imported. The runtime sets EXACT, unless in guard mode.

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


def cupy_compiler(module: Any) -> None:
    compile_cached = module._compile_with_cache_cuda

    @functools.wraps(compile_cached)
    def with_lines(source: str, options: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        # The last two hold the PTX as well, and a second request would only bring a warning.
        given = {"-lineinfo", "--generate-line-info", "-G", "--device-debug"} & set(options)
        options = options if given else (*options, "--generate-line-info")
        return compile_cached(source, options, *args, **kwargs)

    module._compile_with_cache_cuda = with_lines


def cupy_pool(cuda: Any) -> None:
    """Makes device pools, the default among them, tell the runtime of each array."""
    import ctypes

    # Keeping the GIL keeps these calls in the order of the pool's own.
    runtime = ctypes.PyDLL(None)
    register, release = runtime.gpusafe_register_v1, runtime.gpusafe_release_v1
    for call in register, release:
        call.argtypes, call.restype = (ctypes.c_uint64, ctypes.c_uint64), None
    pointer_to, unowned = cuda.MemoryPointer, cuda.UnownedMemory

    class Lease:
        """Holds a block until the last array in it is gone."""

        __slots__ = ("block",)

        def __init__(self, block: Any) -> None:
            self.block = block

        def __del__(self) -> None:
            release(self.block.ptr, 0)

    class MemoryPool(cuda.MemoryPool):  # type: ignore[misc]
        def __init__(self, allocator: Any = None) -> None:
            super().__init__(allocator)
            # CuPy knows managed memory by its class, which a lease would hide.
            self._plain = allocator is None

        def malloc(self, size: int) -> Any:
            block = super().malloc(size)
            if not (size and self._plain):
                return block
            register(block.ptr, size)
            return pointer_to(unowned(block.ptr, block.mem.size, Lease(block), block.device_id), 0)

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


# JAX imports its plugin when it first needs a device, which is after the program's own settings.
def jax_compiler(_plugin: Any) -> None:
    from jaxlib.version import __version_info__ as version

    flag, flags = "--xla_gpu_generate_line_info", os.environ.get("XLA_FLAGS", "")
    if version < (0, 6):
        raise RuntimeError("XLA might not know " + flag)
    names_a_file = flags.strip()[:1] not in ("", "-")
    if flag not in flags and not names_a_file:
        os.environ["XLA_FLAGS"] = f"{flags} {flag}=true".lstrip()


def jax_allocator(_plugin: Any) -> None:
    """Makes each buffer an allocation of its own, unless the user has sized or chosen a pool."""
    pool_settings = ("XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    if not any(name in os.environ for name in (*pool_settings, "XLA_CLIENT_MEM_FRACTION")):
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


JAX_PLUGINS = ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13")
FOR_BOUNDS: list[tuple[str, Change]] = [
    ("cupy.cuda", cupy_pool),
    *((name, jax_allocator) for name in JAX_PLUGINS),
]
FOR_PTX: list[tuple[str, Change]] = [
    ("cupy.cuda.compiler", cupy_compiler),
    ("numba.cuda.cudadrv.driver", numba_linker),
    ("numba.cuda.codegen", numba_cache),
    *((name, jax_compiler) for name in JAX_PLUGINS),
]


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
                warning = f"cannot adapt this version of {name}: {error!r}"
                print(f"=={os.getpid()}== WARNING: gpusafe: {warning}", file=sys.stderr)


sys.meta_path.insert(0, Adapter(FOR_BOUNDS + (FOR_PTX if globals()["EXACT"] else [])))
