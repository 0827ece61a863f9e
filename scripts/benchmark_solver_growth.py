"""How the solver's time and memory grow, and how soon a new process has its first gradient.

Memory is the rise in the peak resident size of a process of its own, which needs Linux.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from benchmark_solver import apart, seconds
from measuring import ROOT
from solver_cases import Case, crowd, layers, network, normal
from solver_peers import in_torch


def resident(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def cost(case, steps, timed, keywords):
    """Seconds and megabytes of a gradient through so many Runge-Kutta steps."""
    build = {"wide": lambda: Case(network("tanh"), layers(32, 1024, 32), normal(256, 32), np.arange(2.0))}
    case = build[case]() if case in build else crowd(*case)

    def gradient(case, steps):
        options = {"step_size": case.times[-1] / steps}
        return in_torch("nnode", "rk4", case, name="odeint_adjoint", options=options, **keywords)

    gradient(replace(case, y0=case.y0[:16], times=case.times[[0, -1]]), 1)(0)
    run, before = gradient(case, steps), resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    run(0)
    megabytes = resident("VmHWM") - before
    return seconds(run, 0) if timed else None, megabytes


def scaling():
    print("| Executor, rows | Ten times the | Time | Memory |\n|---|---|---|---|")
    for executor, rows, steps in (("auto", 200, 20), ("auto", 2000, 20), ("torch", 500, 20)):
        sizes = {"": (1, 1, 1), "batch": (10, 1, 1), "steps": (1, 10, 1), "output times": (1, 1, 10)}
        costs = {
            name: np.array(apart(cost, (a * rows, c * 100), b * steps, True, {"executor": executor}))
            for name, (a, b, c) in sizes.items()
        }
        for name in list(sizes)[1:]:
            print(
                "| {} | {} | {:.1f} | {:.1f} |".format(f"{executor}, {rows}", name, *costs[name] / costs[""]),
                flush=True,
            )


def memory():
    print("| Adjoint | Executor | MB at 10 steps | MB at 1,000 steps |\n|---|---|---|---|")
    for gradient, executor in (("checkpoint", "auto"), ("checkpoint", "torch"), ("continuous", "torch")):
        keywords = {"gradient": gradient, "executor": executor}
        sizes = [apart(cost, "wide", steps, False, keywords)[1] for steps in (10, 1000)]
        print("| {} | {} | {:.0f} | {:.0f} |".format(gradient, executor, *sizes), flush=True)


def first():
    print("| Library | Seconds to the first gradient |\n|---|---|")
    for library in ("nnode", "diffrax"):
        program = "import solver_cases as c, solver_peers as p; "
        program += f"p.gradient_in('{library}', 'tsit5', c.cases()['spiral'])(1e-4)"
        line, samples = [sys.executable, "-c", program], []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run(line, check=True, cwd=ROOT / "scripts", env=os.environ | {"PYTHONPATH": str(ROOT)})
            samples.append(time.perf_counter() - start)
        print(f"| {library} | {min(samples):.1f} |")


if __name__ == "__main__":
    parts = {"scaling": scaling, "memory": memory, "first": first}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()
