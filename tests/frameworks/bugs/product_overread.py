# A product in PyTorch is given a matrix that ends 32 bytes past its tensor.
#
# each: mm linear bmm mv
# finding: out-of-bounds read of 65536 bytes in global memory
# at: made bug
# says: in cublas
# says: ends 32 bytes after, a 65504-byte allocation
# checked: any

import sys

import torch

from support import BUG, over


def ones(*shape):
    return torch.ones(shape, dtype=torch.float16, device="cuda")


tensor = torch.ones(128 * 256 - 16 * BUG, dtype=torch.float16, device="cuda")  # <- made
matrix = over(tensor.data_ptr(), 128 * 256, torch.float16).view(128, 256)
operator, *operands = {
    "mm": (torch.mm, matrix, ones(256, 64)),
    # With a bias, this goes to cuBLASLt.
    "linear": (torch.nn.functional.linear, matrix, ones(64, 256), ones(64) - 1),
    "bmm": (torch.bmm, matrix.view(4, 32, 256), ones(4, 256, 64)),
    "mv": (torch.mv, matrix, ones(256)),
}[sys.argv[1]]
product = operator(*operands)  # <- bug
assert (product.cpu() == 256).all()
