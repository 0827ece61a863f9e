"""Bermudan options with published values. Nothing is read from the data folder."""

from functools import partial

from measuring import main, train


def bounds(label, problem):
    run = train({"task": "stopping", "problem": problem, "model": {"kind": "mlp"}})
    test, baseline = run.metrics["test"], run.metrics["baselines"]["longstaff_schwartz"]
    shown = [
        f"{scores[name]:.3f} ± {scores[f'{name}_std_error']:.3f}"
        for scores, name in ((test, "lower"), (test, "upper"), (baseline, "lower"))
    ]
    yield f"{label}: lower, upper, Longstaff-Schwartz", ", ".join(shown), run.seconds


def max_call(assets, _):
    process = {"kind": "gbm", "assets": assets, "spot": 100, "rate": 0.05, "dividend": 0.1, "volatility": 0.2}
    problem = {"process": process, "payoff": "max(max(S) - 100, 0)", "maturity": 3, "dates": 9}
    return bounds(f"Max-call on {assets} assets", problem)


def put(_):
    process = {"kind": "gbm", "spot": 36, "rate": 0.06, "volatility": 0.2}
    return bounds("Put", {"process": process, "payoff": "max(40 - S, 0)", "maturity": 1, "dates": 50})


main({f"call{assets}": partial(max_call, assets) for assets in (2, 3, 5, 10)} | {"put": put})
