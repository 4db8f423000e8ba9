# A weight dies with the function that captured it, and the next capture gives its memory back.
# After vllm-project/vllm#43909.
#
# finding: use-after-free read
# at: made replayed
# says: gather
# never: reduce_kernel
# checked: some

import torch

from support import BUG

ids = torch.tensor([7, 30000], device="cuda")


def capture(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, work()


def prepare():
    weight = torch.ones(32768, 256, dtype=torch.bfloat16, device="cuda")  # <- made
    return *capture(lambda: (weight[ids] * 2).sum(1)), None if BUG else weight


graph, sums, kept = prepare()
capture(lambda: ids + 1)
graph.replay()  # <- replayed
print(sums.tolist())
