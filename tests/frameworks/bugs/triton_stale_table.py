# A Triton kernel loads the address of a freed tensor, while the GPU is far behind the host. The
# tensor is the first from its line, or the 1000th.
#
# each: 1 1000
# finding: use-after-free
# at: made freed launch
# checked: some

import sys

import torch
import triton
import triton.language as tl

from support import BUG, sleep


@triton.jit
def clear(table):
    values = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(values + tl.arange(0, 1024), 0.0)


# Compiled first, since the compiler keeps a copy of the script's variables.
spare = torch.empty(1024, device="cuda")
table = torch.tensor([spare.data_ptr()], device="cuda")
clear[(1,)](table)
for _ in range(int(sys.argv[1])):
    tensor = torch.empty(1024, device="cuda")  # <- made
table.fill_(tensor.data_ptr())
sleep(500)
clear[(1,)](table)
kept = None if BUG else tensor
del tensor  # <- freed
clear[(1,)](table)  # <- launch
torch.cuda.synchronize()
