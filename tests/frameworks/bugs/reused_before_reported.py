# By the time that the GPU gets to an overrun, many other tensors have had the same bytes.
#
# each: triton torch
# finding: out-of-bounds write
# at: made
# never: innocent
# checked: some

import sys

import torch
import triton
import triton.language as tl

from support import BUG, over, sleep


@triton.jit(do_not_specialize=["count"])
def clear(values, count):
    places = tl.arange(0, 1024)
    tl.store(values + places, 0.0, mask=places < count)


def guilty():
    return torch.empty(1000, device="cuda")  # <- made


def innocent():
    return torch.empty(1000, device="cuda")


for step in range(500):
    if step == 300:
        sleep(500)
    tensor = guilty() if step % 70 == 0 else innocent()
    count = 1000 + (BUG and step == 350)
    if sys.argv[1] == "triton":
        clear[(1,)](tensor, count)
    else:
        over(tensor.data_ptr(), count).fill_(1)
    del tensor
torch.cuda.synchronize()
