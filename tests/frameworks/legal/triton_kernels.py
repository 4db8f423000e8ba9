# Runs Triton kernels at sizes that their tiles do not divide, and compares them with PyTorch's.
#
# each: matmul tma softmax attention
# flags: --tensors
# checked: some

import torch

import kernels
from support import digest, run_named


def halves(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def show(result, expected):
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
    print(digest(result))


def matmul():
    a, b = halves(333, 528), halves(528, 272)
    show(kernels.matmul(a, b), a @ b)


def tma():
    a, b = halves(333, 520), halves(264, 520)
    show(kernels.tma_matmul(a, b), a @ b.T)


def softmax():
    x = torch.randn(77, 781, device="cuda")
    show(kernels.softmax(x), x.softmax(1))


def attention():
    q, k, v = (halves(3, 333, 64) for _ in range(3))
    show(kernels.attention(q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v))


if __name__ == "__main__":
    run_named(globals())
