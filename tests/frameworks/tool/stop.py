# A finding raises, so that Python cleans up and keeps what it has buffered.
#
# shell: $CTL run -- python3 $APP "$@" || status=$?
# shell: cat log; exit $status
# each: raises swallows distributed
# finding: out-of-bounds write of 4 bytes
# prints: step 1, caught, refused, finally, atexit
# never: terminate called

import atexit
import os
import sys
import time

import torch
import torch.distributed as dist

from support import over, sleep

log = open("log", "w")  # noqa: SIM115 - it must be the interpreter that flushes it
atexit.register(log.write, "atexit")
tensor, pinned = torch.ones(100, device="cuda"), torch.ones(100).pin_memory()
tensor.copy_(pinned, non_blocking=True)
if distributed := sys.argv[1] == "distributed":
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(tensor)
    # The watchdog is still waiting for this one when the finding comes.
    sleep(250)
    dist.all_reduce(tensor)
log.write("step 1, ")
try:
    over(tensor.data_ptr(), 101).fill_(2)
    print(tensor.sum().item())
except RuntimeError:
    log.write("caught, ")
    del pinned
    try:
        tensor.zero_()
    except RuntimeError:
        log.write("refused, ")
    if sys.argv[1] == "raises":
        raise
finally:
    time.sleep(0.5 * distributed)
    log.write("finally, ")
