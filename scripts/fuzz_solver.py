"""Compare the solver with plain backpropagation on random fields, and with the matrix exponential.

python scripts/fuzz_solver.py --fields 10000 --systems 1000

It prints each seed that differs, and exits with 1 if there is one. A field is counted apart if
rounding decides the reference: it differs from itself when y0 or a sine moves by one bit, or nnode matches it
in float64.
"""

import argparse
import multiprocessing
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.ode.random_fields import (
    RandomField,
    agrees_in_float64,
    compare_with_torch,
    is_chaotic,
    linear_system_errors,
)

METHODS = ("tsit5", "dopri5", "stiff", "dopri8", "bosh3")
TORCH_EVERY = 7
"""One linear system in so many runs on the torch executor, which is slower."""
ALLOWED_ERROR = 1e-3
OUTCOMES = ("fused", "torch", "decided by rounding", "wrong")


def prepare() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def run_field(seed: int) -> str:
    try:
        return "fused" if "fused" in compare_with_torch(seed) else "torch"
    except Exception as error:
        if isinstance(error, AssertionError) and (is_chaotic(seed) or agrees_in_float64(seed)):
            return "decided by rounding"
        kinds = [kind.__name__ for kind in RandomField(seed).kinds]
        print(
            f"field {seed} {kinds}: {type(error).__name__} {' '.join(str(error).split())[:200]}", flush=True
        )
        return "wrong"


def run_system(seed: int) -> list[float]:
    method, executor = METHODS[seed % len(METHODS)], "auto" if seed % TORCH_EVERY else "torch"
    errors = linear_system_errors(seed, method, executor)
    if not max(errors) < ALLOWED_ERROR:
        print(f"system {seed}, {method} on {executor}: errors {errors}", flush=True)
    return errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", type=int, default=1000)
    parser.add_argument("--systems", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(args.processes, prepare) as pool:
        results = pool.map(run_field, range(args.first, args.first + args.fields), 20)
        counts = ", ".join(f"{results.count(kind)} {kind}" for kind in OUTCOMES)
        print(f"{args.fields} fields: {counts}", flush=True)
        errors = np.array(pool.map(run_system, range(args.first, args.first + args.systems), 10)).reshape(
            -1, 2
        )
    for mode, each in zip(("reverse", "forward"), errors.T, strict=True):
        if len(each):
            print(
                f"{len(each)} systems, {mode}: median error {np.median(each):.1e}, largest {each.max():.1e}"
            )
    return int("wrong" in results or not (errors < ALLOWED_ERROR).all())


if __name__ == "__main__":
    sys.exit(main())
