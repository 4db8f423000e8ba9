"""Times PyTorch and Triton workloads natively and under gpusafe, and prints a Markdown table.

All processes start at once, to share the seconds that importing takes, and then have the GPU in
turns. Exits with 1 if a workload misses its target.
"""

import argparse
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
        "generation": lambda: (models.generator(models.gpt2(), 64), 1),
        "matmul": lambda: (repeated(kernels.matmul, halves(2, 4096, 4096)), 5),
        "attention": lambda: (repeated(kernels.attention, halves(3, 32, 4096, 64)), 5),
    }[name]()


def work(name):
    """Answers each line of input with the times of a turn, and the GPU's memory in use."""
    import torch

    torch.manual_seed(0)
    round_, rounds = prepare(name)
    if name != "gpt2":
        round_()
    print("null", flush=True)
    for _ in sys.stdin:
        times, before = [], torch.cuda.mem_get_info()[0]
        for _ in range(rounds):
            torch.cuda.synchronize()
            start = time.perf_counter()
            round_()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        grown = before - torch.cuda.mem_get_info()[0]
        print(json.dumps([times, grown]), flush=True)


def turn(process):
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(name, pair, turns):
    """Prints the workload's row, and tells whether it meets its targets."""
    runs = list(zip(*([turn(process) for process in pair] for _ in range(1 + turns)), strict=True))
    native, protected = (statistics.median(t for ts, _ in run[1:] for t in ts) for run in runs)
    row = f"| {name} | {native * 1e3:.1f} | {protected * 1e3:.1f} | {protected / native:.3f} |"
    met = protected / native <= TARGETS[name]
    if name == "gpt2":
        native, protected = (sum(grown for _, grown in run) for run in runs)
        row += f" {native >> 20} | {protected >> 20} |"
        met &= protected / native <= MOST_GPT2_MEMORY
    else:
        row += " | |"
    print(row, "met |" if met else "missed |", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--gpusafectl", default="target/release/gpusafectl")
    parser.add_argument("--turns", type=int, default=5, help="after one to warm up")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)
    if unknown := set(arguments.workloads) - set(TARGETS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    def start(name, prefix):
        command = [*prefix, sys.executable, __file__, "--worker", name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    prefixes = [[], [arguments.gpusafectl, "run", "--"]]
    names = arguments.workloads or TARGETS
    pairs = {name: [start(name, prefix) for prefix in prefixes] for name in names}
    processes = [process for pair in pairs.values() for process in pair]
    if not all(process.stdout.readline() for process in processes):
        sys.exit("a workload did not start")
    print("| Workload | Native, ms | gpusafe, ms | Ratio | Native, MiB | gpusafe, MiB | Target |")
    print("|---|---|---|---|---|---|---|")
    met = [compare(name, pair, arguments.turns) for name, pair in pairs.items()]
    for process in processes:
        process.communicate()
    sys.exit(not all(met) or any(process.returncode for process in processes))


if __name__ == "__main__":
    main()
