"""Times PyTorch and Triton workloads natively and under gpusafe, and prints a Markdown table.

All processes start and warm up at once, and then have the GPU in turns. A process's memory is what
the GPU gets back when it ends, so nothing else may be running.
Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time

# The most time that each workload may take, over native.
TARGETS = {"gpt2": 1.10, "generation": 1 / 0.92, "matmul": 1.10, "attention": 1.10}
MOST_GPT2_MEMORY = 1.05


def prepare(name):
    """One round of the workload, and how many rounds make a turn."""
    import torch

    import kernels
    import models

    def halves(count, *shape):
        return [torch.randn(shape, dtype=torch.float16, device="cuda") for _ in range(count)]

    def repeated(kernel, arguments):
        return lambda: [kernel(*arguments) is None for _ in range(20)]

    return {
        "gpt2": lambda: (models.gpt2_trainer(models.gpt2()), 5),
        "generation": lambda: (models.generator(models.gpt2(), 32), 1),
        "matmul": lambda: (repeated(kernels.matmul, halves(2, 4096, 4096)), 5),
        "attention": lambda: (repeated(kernels.attention, halves(3, 32, 4096, 64)), 5),
    }[name]()


def work(name):
    """Warms up, and then answers each line of input with the times of a turn."""
    import torch

    def timed():
        start = time.perf_counter()
        round_()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    torch.manual_seed(0)
    round_, rounds = prepare(name)
    for _ in itertools.chain([None], sys.stdin):
        print(json.dumps([timed() for _ in range(rounds)]), flush=True)


def turn(process):
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(name, pair, turns):
    """Prints the workload's times, and tells whether they meet its target."""
    runs = zip(*([turn(process) for process in pair] for _ in range(turns)), strict=True)
    times = [statistics.median(itertools.chain(*run)) * 1e3 for run in runs]
    return row(f"{name}, ms", *times, TARGETS[name])


def held(process):
    """Ends `process`, and gives the MiB of GPU memory that it had."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = sum(map(int, subprocess.check_output(query).split()))
    process.communicate()
    return before - sum(map(int, subprocess.check_output(query).split()))


def row(name, native, protected, target):
    ratio = protected / native
    print(f"| {name} | {native:.1f} | {protected:.1f} | {ratio:.3f} | {target:.3f} |", flush=True)
    return ratio <= target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--gpusafectl", default="target/release/gpusafectl")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)
    if unknown := set(arguments.workloads) - set(TARGETS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    def start(name, prefix):
        command = [*prefix, sys.executable, __file__, "--worker", name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    prefixes = [[], [arguments.gpusafectl, "run", "--tensors", "--"]]
    names = arguments.workloads or TARGETS
    pairs = {name: [start(name, prefix) for prefix in prefixes] for name in names}
    processes = [process for pair in pairs.values() for process in pair]
    if not all(process.stdout.readline() for process in processes):
        sys.exit("a workload did not start")
    print("| Workload | Native | gpusafe | Ratio | At most |\n|---|---|---|---|---|")
    met = [compare(name, pair, arguments.turns) for name, pair in pairs.items()]
    if "gpt2" in pairs:
        met.append(row("gpt2, MiB", *map(held, pairs["gpt2"]), MOST_GPT2_MEMORY))
    for process in processes:
        if process.returncode is None:
            process.communicate()
    sys.exit(not all(met) or any(process.returncode for process in processes))


if __name__ == "__main__":
    main()
