# Runs Triton kernels at sizes that their tiles do not divide. PyTorch's results come from the CPU,
# so the summary counts only Triton's kernels. TMA copies are checked only in part.
#
# each: softmax+matmul+attention+tma+chunks specialised
# checked: some
# says: 0 by guard pages only
# extra-seconds: 10

import torch
import triton
import triton.language as tl

import kernels
from support import digest, run_named


def halves(*shape):
    return torch.randn(shape).half()


def compare(kernel, reference, *inputs):
    result = kernel(*(tensor.cuda() for tensor in inputs)).cpu()
    expected = reference(*(tensor.float() for tensor in inputs))
    torch.testing.assert_close(result.float(), expected, rtol=0.01, atol=0.01)
    print(digest(result))


def matmul():
    # Rows that are multiples of 16 are copied asynchronously, and others element by element.
    for depth, width in (528, 272), (131, 77):
        compare(kernels.matmul, torch.mm, halves(333, depth), halves(depth, width))


def tma(kernel=kernels.tma_matmul):
    compare(kernel, lambda a, b: a @ b.T, halves(333, 520), halves(264, 520))


def specialised():
    tma(kernels.specialised_matmul)


def softmax():
    compare(kernels.softmax, lambda x: x.softmax(1), torch.randn(77, 781))


def attention():
    reference = torch.nn.functional.scaled_dot_product_attention
    compare(kernels.attention, reference, *(halves(3, 333, 64) for _ in range(3)))


@triton.jit
def number(address, first):
    index = first + tl.arange(0, 1024)
    tl.store(address.to(tl.pointer_type(tl.int32)) + index, index)


def chunks():
    # Some of these biased pointers are the very start of an earlier chunk that has the same tag.
    parts = [torch.empty(1024, dtype=torch.int32, device="cuda") for _ in range(400)]
    for place, part in enumerate(parts):
        first = place % 100 * 1024
        number[(1,)](part.data_ptr() - 4 * first, first)
    print(digest(*parts))


if __name__ == "__main__":
    run_named(globals())
