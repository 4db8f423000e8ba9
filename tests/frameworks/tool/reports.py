# One of PyTorch's own kernels, unchecked, faults after an innocent one. What does the report say,
# and when? The summary lists every kernel, so two cases cut it short.
#
# shell: RANK=3 $CTL run --machine-code off --on-error continue --format json \
# shell: --log-file log -- python3 $APP caught
# prints: the report came first
# exit: 86
# checked: any
#
# case: graph
# shell: RANK=3 $CTL run --machine-code off -- python3 $APP graph 2> log || status=$?
# shell: sed /SUMMARY/q log >&2; exit $status
# finding: out-of-bounds read
# at: made replayed
# says: sqrt_kernel
# says: sigmoid_kernel
# says: found at
# says: on rank 3
#
# case: blocking-launches
# shell: $CTL run --machine-code off --blocking-launches \
# shell: -- python3 $APP eager 2> log || status=$?
# shell: sed /SUMMARY/q log >&2; exit $status
# finding: out-of-bounds read
# at: made bug
# says: sqrt_kernel
# never: sigmoid_kernel
# never: tanh_kernel

import json
import time
from pathlib import Path

import torch

from support import over, run_named

tensor = torch.ones(1024, device="cuda")  # <- made
other = torch.ones(1024, device="cuda")
view = over(tensor.data_ptr(), 1056)
# CUDA may wait for the GPU as it loads a kernel.
other.sigmoid_().sqrt_().tanh_()
torch.cuda.synchronize()


def eager():
    other.sigmoid_()
    view.sqrt_()  # <- bug
    other.tanh_()


def graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager()
    graph.replay()  # <- replayed
    torch.cuda.synchronize()


def caught():
    def has(stack, function):
        return any(frame["function"] == function and frame["file"] == __file__ for frame in stack)

    start = time.time()
    try:
        eager()
        torch.cuda.synchronize()
    except RuntimeError:
        records = map(json.loads, Path("log").read_text().splitlines())
        (finding,) = (record for record in records if record["type"] == "finding")
        print(finding)
        assert finding["rank"] == 3 and start - 1 <= finding["time_ms"] / 1000 <= time.time()
        assert finding["object"]["size"] == 4096 and has(finding["object"]["allocated"], "<module>")
        launches = finding["origin"]["launches"]
        assert any("sqrt" in str(launch) and has(launch["stack"], "eager") for launch in launches)
        print("the report came first")


run_named(globals())
