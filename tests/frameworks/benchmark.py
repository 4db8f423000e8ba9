"""Times PyTorch and Triton workloads natively and under gpusafe, and prints a Markdown table.

All processes start and warm up at once, and then have the GPU in short turns. A ratio is the median
over pairs of neighbouring turns. PyTorch keeps the memory that it once needed, so a process's peak
is what the GPU gets back when it ends, page tables included. Nothing else may be running.
Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import time

TOKENS, LAUNCHES = 16, 20


def gpt2():
    import models

    return models.gpt2_trainer(models.gpt2())


def lengths():
    import models

    return models.changing_trainer(models.llama())


def generation():
    import models

    return models.generator(models.gpt2(), TOKENS)


def triton(name, count, *shape):
    import torch

    import kernels

    kernel = getattr(kernels, name)
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") for _ in range(count)]
    return lambda: [kernel(*inputs) is None for _ in range(LAUNCHES)]


def cupy():
    import cupy

    x = cupy.ones((1000, 1000), cupy.float32)
    return lambda: [(cupy.tanh(x * 2 + 1) - x) is None for _ in range(LAUNCHES)]


def jax():
    import jax
    import jax.numpy as jnp

    def loss(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ layer)
        return x.sum()

    layers = [jnp.ones((2048, 2048), jnp.bfloat16) for _ in range(8)]
    step = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready([step(layers, layers[0])[0] for _ in range(LAUNCHES)])


def milliseconds(seconds):
    return seconds * 1e3


def each_launch(seconds):
    return seconds * 1e6 / LAUNCHES


# What makes one round, the row's title, its figure from a round's time, and its target.
WORKLOADS = {
    "gpt2": (gpt2, "GPT-2 step, ms", milliseconds, 1.10),
    "lengths": (lengths, "Llama step on changing lengths, ms", milliseconds, 1.08),
    "generation": (generation, "Generation, tokens a second", lambda time: TOKENS / time, 0.92),
    "matmul": (lambda: triton("matmul", 2, 4096, 4096), "Triton matmul, µs", each_launch, 1.10),
    "tma": (lambda: triton("tma_matmul", 2, 4096, 4096), "TMA matmul, µs", each_launch, 1.10),
    "attention": (lambda: triton("attention", 3, 32, 4096, 64), "Attention, µs", each_launch, 1.10),
    "cupy": (cupy, "Four CuPy operators, µs", each_launch, None),
    "jax": (jax, "JAX gradient step, µs", each_launch, None),
}
MOST_GPT2_MEMORY = 1.05
ROUNDS_TO_WARM_UP, SECONDS_TO_SETTLE, LEAST_TURNS = 12, 1, 11


def work(name):
    """Warms up, and then answers each line of input with the time of a round."""
    round_ = WORKLOADS[name][0]()

    def timed():
        start = time.perf_counter()
        round_()
        if name == "cupy":
            sys.modules["cupy"].cuda.Device().synchronize()
        elif name != "jax":
            sys.modules["torch"].cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(ROUNDS_TO_WARM_UP):
        timed()
    print("ready", flush=True)
    for _ in sys.stdin:
        # The first brings the process back into the caches.
        timed()
        print(timed(), flush=True)


def turn(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(name, pairs, seconds):
    """Prints the workload's figures, and tells whether they meet its target."""
    _, title, figure, target = WORKLOADS[name]
    figures, end = [], time.monotonic() + seconds
    try:
        while len(figures) < LEAST_TURNS or time.monotonic() < end:
            lap, index = divmod(len(figures), len(pairs))
            pair, order = pairs[index], -1 if lap % 2 else 1
            figures.append([figure(turn(process)) for process in pair[::order]][::order])
    except (BrokenPipeError, ValueError):
        print(f"| {title} | failed | | | |", flush=True)
        return False
    return row(title, figures, target)


def held(process):
    """Ends `process`, and gives the MiB of GPU memory that it had."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = sum(map(int, subprocess.check_output(query).split()))
    process.communicate()
    return before - sum(map(int, subprocess.check_output(query).split()))


def row(title, figures, target):
    """Takes pairs of figures. A target below 1 is the least ratio, and any other the most."""
    native, protected = map(statistics.median, zip(*figures, strict=True))
    ratio = statistics.median(second / first for first, second in figures)
    wanted = f"at {'least' if target < 1 else 'most'} {target:.2f}" if target else ""
    print(f"| {title} | {native:.1f} | {protected:.1f} | {ratio:.3f} | {wanted} |", flush=True)
    return not target or (ratio >= target if target < 1 else ratio <= target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    listed = f"of {', '.join(WORKLOADS)}; default: those with a target"
    parser.add_argument("workloads", nargs="*", help=listed)
    parser.add_argument("--gpusafectl", default="target/release/gpusafectl")
    parser.add_argument("--flags", default="", help="for gpusafectl run, as in --flags='--stats'")
    parser.add_argument("--seconds", type=float, default=4, help="to measure each workload for")
    # One process can be some percent slower than its like, for as long as it lives.
    parser.add_argument("--pairs", type=int, default=3, help="of processes for each workload")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    def start(name, prefix):
        command = [*prefix, sys.executable, __file__, "--worker", name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    # JAX would take three quarters of the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    prefixes = [[], [arguments.gpusafectl, "run", *shlex.split(arguments.flags), "--"]]
    names = arguments.workloads or [name for name, (*_, target) in WORKLOADS.items() if target]
    teams = {
        name: [[start(name, prefix) for prefix in prefixes] for _ in range(arguments.pairs)]
        for name in names
    }
    processes = [process for pairs in teams.values() for pair in pairs for process in pair]
    for process in processes:
        process.stdout.readline()
    time.sleep(SECONDS_TO_SETTLE)
    print("| Workload | Native | gpusafe | Ratio | Target |\n|---|---|---|---|---|")
    met = [compare(name, pairs, arguments.seconds) for name, pairs in teams.items()]
    if "gpt2" in teams and all(process.poll() is None for process in teams["gpt2"][0]):
        peaks = [*map(held, teams["gpt2"][0])]
        met.append(row("GPT-2 peak GPU memory, MiB", [peaks], MOST_GPT2_MEMORY))
    for process in processes:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
    statuses = [process.wait() for process in processes]
    sys.exit(not all(met) or any(statuses))


if __name__ == "__main__":
    main()
