"""Runs PyTorch's OpInfo database, forward and backward, twice natively and once under gpusafe.

Exits with 1 on a finding, or if a result differs under gpusafe where the native runs agree.
Needs the `expecttest` package.
"""

import argparse
import collections
import contextlib
import itertools
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SAMPLES, RETRIES = 6, 200
DTYPES = ["float32", "bfloat16", "int64"]
# Their results are whatever was in memory.
UNINITIALISED = ("empty", "resize")


def results(op, dtype):
    """The tensors that `op` and its backward pass give, for a few of its samples."""
    import torch
    from torch.utils._pytree import tree_leaves

    def tensors(tree):
        return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cuda", dtype, requires_grad=backward), 60))
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        torch.manual_seed(0)
        outputs = tensors(op(sample.input, *sample.args, **sample.kwargs))
        yield from outputs
        inputs = [x for x in tensors([sample.input, sample.args, sample.kwargs]) if x.requires_grad]
        if outputs := [y for y in outputs if y.requires_grad and y.layout == torch.strided]:
            seeds = [torch.ones_like(y) for y in outputs]
            yield from tensors(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True))


def work(shard, shards, doubted):
    """Prints a digest for each operator and type, or many for each of the `doubted`."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    from support import digest

    warnings.simplefilter("ignore")
    for op in op_db[shard::shards]:
        for dtype in (getattr(torch, name) for name in DTYPES):
            case = f"{op.full_name}:{dtype}"
            runs = RETRIES * (case in doubted) if doubted else op.supports_dtype(dtype, "cuda")
            for _ in range(runs):
                outcome = "raises"
                with contextlib.suppress(Exception):
                    outcome = digest(*results(op, dtype))
                torch.cuda.synchronize()
                print(case, outcome, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpusafectl", default="target/release/gpusafectl")
    parser.add_argument("--shards", type=int, default=5, help="processes for each of the runs")
    parser.add_argument("--out", type=Path, default=Path("target/opinfo"), help="keeps native runs")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--doubted", nargs="*", default=[], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker is not None:
        return work(arguments.worker, arguments.shards, arguments.doubted)

    protected = [arguments.gpusafectl, "run", "--on-error", "continue", "--stats", "--"]
    runs = {"gpusafe": protected, "native": [], "again": []}
    arguments.out.mkdir(parents=True, exist_ok=True)

    def start(run, shard):
        digests = arguments.out / f"{run}.txt"
        if run != "gpusafe" and digests.exists():
            return 0, digests.read_text()
        command = [*runs[run], sys.executable, __file__, f"--shards={arguments.shards}"]
        with open(arguments.out / f"{run}-{shard}.log", "w") as log:
            options = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
            done = subprocess.run([*command, f"--worker={shard}"], check=False, **options)
        return done.returncode, done.stdout

    with ThreadPoolExecutor(len(runs) * arguments.shards) as pool:
        jobs = {run: [pool.submit(start, run, n) for n in range(arguments.shards)] for run in runs}
    digests, failed = {}, False
    for run, shards in jobs.items():
        statuses, outputs = zip(*(shard.result() for shard in shards), strict=True)
        digests[run] = dict(line.split() for line in "".join(outputs).splitlines())
        if any(statuses):
            print(f"{run}: exit statuses {statuses}; see {arguments.out}/{run}-*.log")
            failed = True
        else:
            lines = (f"{case} {digest}\n" for case, digest in digests[run].items())
            (arguments.out / f"{run}.txt").write_text("".join(lines))
    stable = {
        case: digest
        for case, digest in digests["native"].items()
        if digests["again"].get(case) == digest and not any(name in case for name in UNINITIALISED)
    }
    changed = [case for case, digest in stable.items() if digests["gpusafe"].get(case) != digest]
    if changed:
        # Atomic additions may come in the same order twice, by chance.
        command = [sys.executable, __file__, "--shards=1", "--worker=0", "--doubted", *changed]
        outcomes = set(subprocess.check_output(command, text=True).splitlines())
        counts = collections.Counter(outcome.split()[0] for outcome in outcomes)
        stable = {case: digest for case, digest in stable.items() if counts[case] < 2}
        changed = [case for case in changed if case in stable]
    operators = {case.split(":")[0] for case in digests["native"]}
    raising = sum(digest == "raises" for digest in stable.values())
    print(f"{len(operators)} operators, {len(digests['native'])} cases, {len(stable)} repeatable")
    print(f"{raising} of those raise natively; {len(changed)} differ under gpusafe:", *changed[:40])
    sys.exit(failed or bool(changed))


if __name__ == "__main__":
    main()
