"""One solve with its gradient, in nnode and its peers, at equal accuracy of the gradient.

Needs the `peers` extra. Each library runs in a process of its own, so that thread pools do not compete.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from measuring import ROOT
from solver_cases import cases
from solver_peers import gradient_in, in_torch, methods

sys.path.insert(0, str(ROOT))
LIBRARIES = ("nnode", "diffrax", "torchode", "torchdiffeq")
TOLERANCES = [10 ** (-n / 2) for n in range(3, 17)]


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def vector(gradient):
    return np.concatenate([np.ravel(np.asarray(part)) for part in gradient])


def seconds(call, *arguments):
    samples = []
    while len(samples) < 3 or sum(samples) < 0.5:
        start = time.perf_counter()
        call(*arguments)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def reference(case):
    if case.stiff:
        return vector(gradient_in("diffrax", "kvaerno5", case)(1e-9))
    return vector(in_torch("torchdiffeq", "dopri5", case, double=True)(case.goal * 1e-5))


def references(names):
    return {name: reference(cases()[name]) for name in names}


def errors(gradient, truth):
    """Each tolerance, from the loosest, with the relative error that it gives."""
    for tolerance in TOLERANCES:
        try:
            yield tolerance, np.linalg.norm(vector(gradient(tolerance)) - truth) / np.linalg.norm(truth)
        except AssertionError:  # the solve blew up
            continue


def best_times(library, truths):
    times = {}
    for name, truth in truths.items():
        case, times[name] = cases()[name], np.inf
        for method in methods(library, case):
            gradient = gradient_in(library, method, case)
            enough = next((x for x, error in errors(gradient, truth) if error <= case.goal), None)
            times[name] = min(times[name], seconds(gradient, enough) if enough else np.inf)
    return times


def curve(library, name, truth):
    method = methods(library, cases()[name])[-1]
    gradient = gradient_in(library, method, cases()[name])
    return method, [(error, 1e3 * seconds(gradient, x)) for x, error in errors(gradient, truth) if x > 1e-7]


def plot(name, path):
    from matplotlib.figure import Figure

    truth, figure = apart(references, [name])[name], Figure((6, 3.8), layout="constrained")
    axes = figure.subplots()
    for library in LIBRARIES:
        method, points = apart(curve, library, name, truth)
        axes.loglog(*zip(*points, strict=True), "o-", markersize=4, label=f"{library}, {method}")
    axes.set(xlabel="relative error of the gradient", ylabel="milliseconds", title=f"The {name} field")
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=110)


def table(names):
    truths = apart(references, names)
    times = [apart(best_times, library, truths) for library in LIBRARIES]
    print("| Case |", " | ".join(LIBRARIES), "| Times the fastest peer |\n" + "|---" * 6 + "|")
    for name in names:
        ours, *peers = row = [1e3 * each[name] for each in times]
        cells = " | ".join(f"{x:.{0 if x > 100 else 1 if x > 10 else 2}f}" if x < np.inf else "" for x in row)
        print(f"| {name} | {cells} | {min(peers) / ours:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(cases()), default=list(cases()), metavar="CASE")
    parser.add_argument("--plot", metavar="PNG", help="draw work against precision for the first case")
    arguments = parser.parse_args()
    if arguments.plot:
        plot(arguments.only[0], arguments.plot)
    else:
        table(arguments.only)
