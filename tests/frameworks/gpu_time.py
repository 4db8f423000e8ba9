"""Prints the GPU time of a model's kernels natively and under gpusafe, and the share checked.

The time is the profiler's sum over the kernels of one step, so it leaves the host's cost out.
All processes warm up at once, and then have the GPU in turns.
"""

import argparse
import collections
import json
import shlex
import statistics
import subprocess
import sys
import tempfile

WORKLOADS = {
    "llama": lambda models: models.gpt2_trainer(models.llama(), batch=4, length=1024),
    "llama-generation": lambda models: models.generator(models.llama(), 16),
    "gpt2": lambda models: models.gpt2_trainer(models.gpt2()),
    "resnet50": lambda models: models.image_trainer(models.resnet50()),
}
STEPS_TO_WARM_UP, TURNS = 3, 3
COVERED, UNCOVERED = ["proved", "exact", "operands"], ["partial", "guarded"]


def work(name):
    """Answers each line of input with the microseconds that each kernel took in a step."""
    import torch

    import models

    def profile():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            step()
            torch.cuda.synchronize()
        return {event.key: event.device_time_total for event in trace.key_averages()}

    step = WORKLOADS[name](models)
    for _ in range(STEPS_TO_WARM_UP):
        step()
    profile()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(profile()), flush=True)


def kernel_times(process):
    turns = collections.defaultdict(list)
    for _ in range(TURNS):
        print(file=process.stdin, flush=True)
        for kernel, time in json.loads(process.stdout.readline()).items():
            turns[kernel].append(time)
    return {kernel: statistics.median(times) for kernel, times in turns.items()}


def covered(report):
    """The share of launches that were proved, exact or checked by their operands."""
    summary = json.loads([line for line in report if line.startswith("{")][-1])
    kernels = summary["kernels"].values()
    good, bad = (sum(one[key] for one in kernels for key in keys) for keys in (COVERED, UNCOVERED))
    return good / (good + bad)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--gpusafectl", default="target/release/gpusafectl")
    parser.add_argument("--flags", default="", help="more flags for gpusafectl run")
    parser.add_argument("--kernels", type=int, default=0, help="list so many that lose most time")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker)

    def start(name, prefix, errors=None):
        command = [*prefix, sys.executable, __file__, "--worker", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        return subprocess.Popen(command, text=True, **pipes)

    flags = ["--stats", "--format", "json", *shlex.split(arguments.flags)]
    protected = [arguments.gpusafectl, "run", *flags, "--"]
    reports = {name: tempfile.TemporaryFile("w+") for name in arguments.workloads}  # noqa: SIM115
    pairs = {name: [start(name, []), start(name, protected, reports[name])] for name in reports}
    for process in (process for pair in pairs.values() for process in pair):
        process.stdout.readline()
    print("| Step | Native, ms | gpusafe, ms | Ratio | Launches checked |\n|---|---|---|---|---|")
    for name, pair in pairs.items():
        native, checked = map(kernel_times, pair)
        for process in pair:
            process.communicate()
        reports[name].seek(0)
        before, after = (sum(times.values()) / 1e3 for times in (native, checked))
        share = covered(reports[name])
        print(f"| {name} | {before:.2f} | {after:.2f} | {after / before:.3f} | {share:.1%} |")
        losses = sorted(checked, key=lambda kernel: native.get(kernel, 0) - checked[kernel])
        for kernel in losses[: arguments.kernels]:
            print(f"  {native.get(kernel, 0):8.0f} µs {checked[kernel]:8.0f} µs  {kernel[:230]}")


if __name__ == "__main__":
    main()
