# After a step of DDP with one rank, NCCL is given a buffer that ends 32 bytes past its tensor.
#
# each: all_reduce all_gather
# finding: out-of-bounds read of 65536 bytes in global memory
# at: made bug
# says: in ncclAll
# says: ends 32 bytes after, a 65504-byte allocation
# checked: any

import os
import sys

import torch
import torch.distributed as dist

from support import BUG, over

os.environ["NCCL_SOCKET_IFNAME"] = "lo"
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
model(torch.ones(8, 64, device="cuda")).sum().backward()
assert (model.module.weight.grad == 8).all()

tensor = torch.ones(16384 - 8 * BUG, device="cuda")  # <- made
sent, result = over(tensor.data_ptr(), 16384, torch.float32), torch.zeros(16384, device="cuda")
collective, *operands = {
    "all_reduce": (dist.all_reduce, sent),
    "all_gather": (dist.all_gather_into_tensor, result, sent),
}[sys.argv[1]]
collective(*operands)  # <- bug
assert (operands[0].cpu() == 1).all()
dist.destroy_process_group()
