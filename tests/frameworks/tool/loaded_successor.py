# A tensor is freed while another stream has yet to read it. The next one in its memory is reached
# only through a table, so gpusafe cannot tell when that is used.
#
# says: call record_stream before the free
# checked: some
# alone: the host must stay ahead of the GPU

import torch
import triton
import triton.language as tl

from support import sleep


@triton.jit
def clear(table):
    values = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(values + tl.arange(0, 1024), 0.0)


side, result = torch.cuda.Stream(), torch.ones(1024, device="cuda") * 2
table = torch.tensor([result.data_ptr()], device="cuda")
clear[(1,)](table)
tensor = torch.ones(1 << 20, device="cuda")
torch.cuda.synchronize()
with torch.cuda.stream(side):
    sleep(500)
    torch.mul(tensor[:1024], 2, out=result)
del tensor
successor = torch.empty(1 << 20, device="cuda")
table.copy_(torch.tensor([successor.data_ptr()]))
clear[(1,)](table)
torch.cuda.synchronize()
