"""Runs the adapter on a stand-in for CuPy. The GPU suite has the real one."""

import importlib
import os
import runpy
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

ADAPT = runpy.run_path(str(Path(__file__).with_name("adapt.py")), {"EXACT": True})
GPU_BYTES, TAG = 32 << 20, 1 << 40


class Block:
    device_id = 0

    def __init__(self, pool, size):
        self.pool, self.ptr, self.mem = pool, pool.used + 4096, SimpleNamespace(size=size)
        pool.used += size

    def __del__(self):
        self.pool.used -= self.mem.size


class Unowned:
    def __init__(self, ptr, size, owner, _device):
        self.ptr, self.size, self.owner = ptr, size, owner


class Pool:
    used = limit = 0

    def __init__(self, allocator):
        self.allocator = allocator

    def malloc(self, size):
        if self.used + size > (self.limit or GPU_BYTES):
            raise MemoryError(size)
        return Block(self, size + -size % 512)

    def get_limit(self):
        return self.limit

    def used_bytes(self):
        return self.used

    total_bytes = used_bytes


class CuPy(unittest.TestCase):
    def setUp(self):
        self.runtime = mock.Mock()
        self.runtime.plan.side_effect = lambda size, _: size + 4096
        self.runtime.lend.side_effect = lambda start, *_: start + TAG
        cuda = SimpleNamespace(
            __name__="cuda",
            Memory=lambda size: ("own", size),
            MemoryPool=Pool,
            get_current_stream=lambda: SimpleNamespace(ptr=7),
            MemoryPointer=lambda memory, _: memory,
            UnownedMemory=Unowned,
            runtime=SimpleNamespace(getDevice=lambda: 0, free=lambda _: None),
        )
        names = "take_block", "return_block", "plan", "lend", "end"
        ADAPT["cupy_pool"](cuda, [getattr(self.runtime, name) for name in names])
        self.pool = cuda.MemoryPool()

    def test_padding_is_in_neither_the_bounds_nor_the_statistics(self):
        memory = self.pool.malloc(4000)
        self.runtime.lend.assert_called_once_with(4096, 4000, 8096, 0, 7)
        self.assertEqual((self.pool.used, self.pool.used_bytes()), (8192, 4096))
        self.assertEqual((memory.ptr, memory.size), (4096 + TAG, 4096))
        del memory
        self.runtime.end.assert_called_once_with(4096 + TAG)
        self.assertEqual((self.pool.used, self.pool.used_bytes()), (0, 0))

    def test_a_small_block_is_the_runtimes_once_there_is_a_context(self):
        self.runtime.take_block.side_effect = [0, 99, 0, 0]
        self.assertEqual(self.pool.allocator(512).ptr, 99)
        self.runtime.return_block.assert_called_once_with(99, 512, 0)
        for size in 512, 2 << 20:
            self.assertEqual(self.pool.allocator(size), ("own", size))

    def test_an_array_without_an_address_gets_memory_of_its_own(self):
        self.runtime.lend.side_effect = [0]
        self.assertEqual((self.pool.malloc(100), self.pool.used), (("own", 100), 0))

    def test_what_fits_natively_still_fits(self):
        self.pool.malloc(GPU_BYTES)
        self.pool.limit = 8192
        arrays = [self.pool.malloc(1024) for _ in range(8)]
        self.assertEqual(self.pool.used, 1024 * len(arrays))

    def test_an_error_names_the_size_that_was_asked_for(self):
        with self.assertRaisesRegex(MemoryError, f"^{1 << 40}$") as caught:
            self.pool.malloc(1 << 40)
        self.assertIsNone(caught.exception.__context__)


class Imports(unittest.TestCase):
    def test_an_unknown_version_runs_as_it_is_after_a_warning(self):
        with tempfile.TemporaryDirectory() as folder, mock.patch("os.write") as write:
            Path(folder, "cupy").mkdir()
            Path(folder, "cupy", "__init__.py").touch()
            Path(folder, "cupy", "cuda.py").write_text("answer = 42")
            with mock.patch.object(sys, "path", [folder, *sys.path]):
                self.assertEqual(importlib.import_module("cupy.cuda").answer, 42)
        self.assertIn(b"cannot adapt this version of cupy.cuda", write.call_args.args[1])

    def test_a_warning_that_gets_no_thread_does_no_harm(self):
        with mock.patch("threading.Thread.start", side_effect=RuntimeError) as start:
            ADAPT["warn"]("lost")
        start.assert_called_once()

    def test_a_warning_that_nobody_reads_does_no_harm(self):
        reader, writer = os.pipe()
        os.close(reader)
        script = f"""if True:
            import runpy, signal
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            runpy.run_path({ADAPT["__file__"]!r}, {{"EXACT": True}})["warn"]("lost")"""
        with open(writer) as broken:
            subprocess.run([sys.executable, "-c", script], stderr=broken, check=True)


unittest.main()
