"""What the framework tests share."""

import ctypes
import functools
import hashlib
import os
import sys

import torch

# A bug program is correct when its last argument is `fixed`.
BUG = sys.argv[-1] != "fixed"
# A pool of compilers takes longer to start than a few kernels take to compile.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def over(address, count, dtype=torch.float32):
    """A tensor that claims `count` elements at `address`, and owns nothing."""
    device = torch.device("cuda", torch.cuda.current_device())
    size = count * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


@functools.cache
def sleeper():
    source = b""".version 7.0
    .target sm_70
    .address_size 64
    .visible .entry sleep(.param .u32 rounds) {
        .reg .b32 left;
        .reg .pred more;
        ld.param.u32 left, [rounds];
    AGAIN:
        nanosleep.u32 1000000;
        sub.s32 left, left, 1;
        setp.gt.s32 more, left, 0;
        @more bra AGAIN;
        ret;
    }
    """
    cuda, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuModuleLoadData(ctypes.byref(module), source) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"sleep") == 0
    return functools.partial(cuda.cuLaunchKernel, kernel, *[1] * 6, 0)


def sleep(milliseconds):
    """Keeps the current stream busy with one kernel.

    `torch.cuda._sleep` can hang beside planted bugs, since a fault may set the GPU's clocks back.
    """
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    rounds = ctypes.c_uint32(milliseconds)
    assert sleeper()(stream, ctypes.byref(ctypes.pointer(rounds)), None) == 0


def stall(ballast, rounds):
    """Keeps the current stream busy, by passes over a large tensor or by one kernel that spins."""
    if "spinning" in sys.argv:
        return sleep(rounds)
    for _ in range(rounds):
        ballast.fill_(1)


def digest(*tensors):
    """A short hash of every bit of `tensors`."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        dense = tensor.detach().to_dense().resolve_conj().cpu()
        flat = dense.reshape(-1).clone(memory_format=torch.contiguous_format)
        hasher.update(flat.view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()[:12]


def run_named(cases):
    """Runs the functions among `cases` that the arguments name. `a+b` shares one process."""
    for name in "+".join(sys.argv[1:]).split("+"):
        print(f"{name}:")
        torch.manual_seed(0)
        cases[name]()
        torch.cuda.synchronize()


def assert_compiled_to_graphs():
    """torch.compile leaves CUDA graphs out with no more than a line in its log."""
    from torch._inductor.cudagraph_trees import get_manager

    assert list(get_manager(torch.cuda.current_device()).get_roots())


def extension(name, source):
    """Builds CUDA `source` as PyTorch builds extensions, and loads it for its C functions."""
    from torch.utils.cpp_extension import load_inline

    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
    path = load_inline(
        name,
        cpp_sources="",
        cuda_sources=source,
        extra_cuda_cflags=["-lineinfo"],
        build_directory=os.getcwd(),
        is_python_module=False,
        no_implicit_headers=True,
    )
    return ctypes.CDLL(path)


def pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())
