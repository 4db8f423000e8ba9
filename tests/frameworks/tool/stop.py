# A finding raises, so that Python cleans up and keeps what it has buffered.
#
# shell: $CTL run -- python3 $APP "$@" || status=$?
# shell: cat log; exit $status
# each: raises swallows
# finding: out-of-bounds write of 4 bytes
# prints: step 1, caught, refused, finally, atexit
# never: terminate called

import atexit
import sys

import torch

from support import over

log = open("log", "w")  # noqa: SIM115 - it must be the interpreter that flushes it
atexit.register(log.write, "atexit")
tensor, pinned = torch.ones(100, device="cuda"), torch.ones(100).pin_memory()
tensor.copy_(pinned, non_blocking=True)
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
    log.write("finally, ")
