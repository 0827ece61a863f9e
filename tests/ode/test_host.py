"""A solve survives the process that it runs in. Each test has a process of its own."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="They use fork, signals and /proc.")


def output_of(program, **environment):
    source = "import math, os, signal, warnings\nimport torch, nnode\n" + dedent(program)
    settings = {"capture_output": True, "text": True, "timeout": 300, "cwd": ROOT}
    result = subprocess.run([sys.executable, "-c", source], env=os.environ | environment, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_without_a_compiler_every_solve_runs_on_torch_after_one_warning():
    program = """
        import sys
        sys.modules["llvmlite.binding"] = None
        rate = torch.ones((), requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for method, dtype in [("tsit5", torch.float32), ("rk4", torch.float64), ("stiff", torch.float64)]:
                y0 = torch.ones(3, 1, dtype=dtype)
                solution = nnode.solve(lambda t, y: -rate * y, y0, [0, 0.5], method=method)
                (gradient,) = torch.autograd.grad(solution.ys[-1].mean(), rate)
                assert abs(gradient + 0.5 * math.exp(-0.5)) < 2e-3 and solution.stats.executor == "torch"
        print(sum("cannot use compiled code" in str(x.message) for x in caught))
    """
    assert output_of(program) == "1"


def test_a_forked_child_can_make_the_first_solve():
    program = """
        torch.set_num_threads(2)
        y0 = torch.ones(400_000, 2)  # starts the OpenMP threads, which the child will lack
        if not (child := os.fork()):
            signal.alarm(120)
            for executor in ("auto", "torch"):
                ys = nnode.solve(lambda t, y: -y, y0, [0, 1], executor=executor).ys
            os._exit(int(abs(ys[-1, 0, 0] - 1 / math.e) > 1e-4))
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(program, OMP_NUM_THREADS="2") == "0"


def test_running_out_of_memory_is_an_exception():
    program = """
        import resource
        gain = torch.ones(1, requires_grad=True)
        y0 = torch.ones(32, 2000)
        solve = lambda steps: nnode.solve(lambda t, y: gain * y, y0, [0, 1], method="rk4", steps=steps)
        solve(2)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**27, size + 2**27))
        try:
            solve(50_000)
        except MemoryError:
            print(solve(2).stats.executor)
    """
    assert output_of(program) == "fused"


def test_a_signal_ends_a_solve_that_would_take_hours():
    program = """
        w, y0 = torch.randn(40, 40) / 10, torch.ones(999, 40)
        solve = lambda steps: nnode.solve(lambda t, y: (y @ w).sin(), y0, [0, 1], method="rk4", steps=steps)
        solve(2)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            solve(10**9)
        except KeyboardInterrupt:
            print(solve(2).stats.executor)
    """
    assert output_of(program, OMP_NUM_THREADS="2") == "fused"
