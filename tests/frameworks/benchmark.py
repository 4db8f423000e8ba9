"""Times framework workloads natively and under gpusafe, and prints a Markdown table.

All processes build their models at once, and then have the GPU in short turns. The first steps are
timed in sum, from the very first on. The later ratio is the median over pairs of neighbouring
turns. PyTorch keeps the memory that it once needed, so a process's peak is what the GPU gets back
when it ends, page tables included. Nothing else may be running. Exits with 1 if a target is missed.
"""

import argparse
import atexit
import contextlib
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

TOKENS, LAUNCHES = 16, 20


def gpt2():
    import models

    return models.gpt2_trainer(models.gpt2())


def lengths():
    import models

    return models.changing_trainer(models.llama())


def expandable():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return lengths()


def graphs(bf16=True):
    import models

    return models.graph_trainer(bf16=bf16)


def lora():
    import models

    return models.gpt2_trainer(models.lora(models.llama()), batch=4)


def resnet50():
    import models

    return models.image_trainer(models.resnet50(), batch=64)


def compiled(mode):
    """Its first steps, which compile, are not timed."""
    # Tuning takes GPU memory, and a process that finds another's results does less of it.
    cache = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    import torch

    import models

    step = models.gpt2_trainer(torch.compile(models.gpt2(layers=4), mode=mode))
    for _ in range(3):
        step()
    return step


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
    "lengths": (lengths, "Llama step on changing lengths, ms", milliseconds, 1.08),
    "expandable": (expandable, "The same with expandable_segments, ms", milliseconds, 1.08),
    "graphs": (graphs, "Graph network step on changing graphs, ms", milliseconds, 1.08),
    "fp32": (lambda: graphs(bf16=False), "The same in fp32, ms", milliseconds, None),
    "gpt2": (gpt2, "GPT-2 step, ms", milliseconds, 1.05),
    "lora": (lora, "LoRA step, ms", milliseconds, 1.05),
    "resnet50": (resnet50, "ResNet-50 step, ms", milliseconds, 1.05),
    "compiled": (lambda: compiled("default"), "Compiled step, ms", milliseconds, 1.05),
    "replayed": (lambda: compiled("reduce-overhead"), "reduce-overhead, ms", milliseconds, 1.05),
    "generation": (generation, "Generating 16 tokens, ms", milliseconds, 1.05),
    "matmul": (lambda: triton("matmul", 2, 4096, 4096), "Triton matmul, µs", each_launch, 1.10),
    "tma": (lambda: triton("tma_matmul", 2, 4096, 4096), "TMA matmul, µs", each_launch, 1.10),
    "attention": (lambda: triton("attention", 3, 32, 4096, 64), "Attention, µs", each_launch, 1.10),
    "cupy": (cupy, "Four CuPy operators, µs", each_launch, 1.15),
    "jax": (jax, "JAX gradient step, µs", each_launch, None),
}
FIRST_ROUNDS, ROUNDS_IN_A_TURN, LEAST_TURNS = 40, 2, 11
MIB_ALLOWED, SHARE_ALLOWED = 64, 1.01
ANSWER = "times:"


def work(name):
    """Answers each line of input with the times of the rounds of one turn."""
    round_ = WORKLOADS[name][0]()

    def timed():
        start = time.perf_counter()
        round_()
        if name == "cupy":
            sys.modules["cupy"].cuda.Device().synchronize()
        elif name != "jax":
            sys.modules["torch"].cuda.synchronize()
        return time.perf_counter() - start

    print(ANSWER, flush=True)
    for _ in sys.stdin:
        print(ANSWER, *[timed() for _ in range(ROUNDS_IN_A_TURN)], flush=True)


def answer(process):
    """The times in the next answer of `process`. A checker's own lines go to standard error."""
    for line in process.stdout:
        if line.startswith(ANSWER):
            return [float(time) for time in line.removeprefix(ANSWER).split()]
        sys.stderr.write(line)
    raise EOFError


def turns(pair, lap):
    """Each process's times of one turn. They go first in alternation."""
    order, times = -1 if lap % 2 else 1, []
    for process in pair[::order]:
        print(file=process.stdin, flush=True)
        times.append(answer(process))
    return times[::order]


def held(process):
    """Ends `process`, and gives the MiB of GPU memory that it had."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = sum(map(int, subprocess.check_output(query).split()))
    process.communicate()
    return before - sum(map(int, subprocess.check_output(query).split()))


def compare(name, pairs, seconds, first_rounds, least_turns):
    """Prints the workload's figures, and tells whether they meet its targets."""
    _, title, figure, target = WORKLOADS[name]
    try:
        laps = range(first_rounds // ROUNDS_IN_A_TURN)
        early = [turns(pair, lap) for pair in pairs for lap in laps]
        later, end = [], time.monotonic() + seconds
        while len(later) < least_turns or time.monotonic() < end:
            lap, index = divmod(len(later), len(pairs))
            # The first round of a turn brings the process back into the caches.
            later.append([times[-1] for times in turns(pairs[index], lap)])
    except (BrokenPipeError, EOFError):
        print(f"| {title} | failed | | | | | |", flush=True)
        return False
    sums = [sum(map(sum, side)) for side in zip(*early, strict=True)]
    ratios = [sums[1] / sums[0], statistics.median(second / first for first, second in later)]
    figures = [figure(statistics.median(side)) for side in zip(*later, strict=True)]
    peaks = [*map(held, pairs[0])]
    cells = [f"{value:.1f}" for value in figures] + [f"{ratio:.3f}" for ratio in ratios[::-1]]
    memory = f"{peaks[0]} {peaks[1] - peaks[0]:+}"
    print(f"| {title} | {' | '.join(cells)} | {target or ''} | {memory} |", flush=True)
    fits = peaks[1] <= peaks[0] * SHARE_ALLOWED + MIB_ALLOWED
    return fits and (not target or max(ratios) <= target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    listed = f"of {', '.join(WORKLOADS)}; default: those with a target"
    parser.add_argument("workloads", nargs="*", help=listed)
    parser.add_argument("--gpusafectl", default="target/release/gpusafectl")
    parser.add_argument("--flags", default="", help="for gpusafectl run, as in --flags='--stats'")
    parser.add_argument("--checker", help="a command to run under in place of gpusafe")
    parser.add_argument("--brief", action="store_true", help="two turns, for a slow checker")
    parser.add_argument("--seconds", type=float, default=4, help="to measure each workload for")
    # One process can be some percent slower than its like, for as long as it lives.
    parser.add_argument("--pairs", type=int, default=2, help="of processes for each workload")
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
    gpusafe = [arguments.gpusafectl, "run", *shlex.split(arguments.flags), "--"]
    prefixes = [[], shlex.split(arguments.checker) if arguments.checker else gpusafe]
    plan = (ROUNDS_IN_A_TURN, 1) if arguments.brief else (FIRST_ROUNDS, LEAST_TURNS)
    names = arguments.workloads or [name for name, (*_, target) in WORKLOADS.items() if target]
    teams = {
        name: [[start(name, prefix) for prefix in prefixes] for _ in range(arguments.pairs)]
        for name in names
    }
    processes = [process for pairs in teams.values() for pair in pairs for process in pair]
    for process in processes:
        with contextlib.suppress(EOFError):
            answer(process)
    heads = ["Native", "Checked", "Ratio", f"Over the first {plan[0]}", "Target", "Peak MiB"]
    print(f"| Workload | {' | '.join(heads)} |\n{'|---' * (len(heads) + 1)}|")
    met = [compare(name, pairs, arguments.seconds, *plan) for name, pairs in teams.items()]
    for process in processes:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
    statuses = [process.wait() for process in processes]
    sys.exit(not all(met) or any(statuses))


if __name__ == "__main__":
    main()
