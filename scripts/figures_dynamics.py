"""The figures of the dynamics task. DATA_FOLDER holds dynamics/ and records/, as the docs describe."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from measuring import main, train

TANKS = {
    "dt": 4,
    "inputs": ["uEst"],
    "outputs": ["yEst"],
    "warmup": 50,
    "test": {"columns": {"uEst": "uVal", "yEst": "yVal"}},
}
BACKENDS = ("nnode", "torchdiffeq")
EVERY_ROW = {"test": 0, "validation": 0}


def positive(**guesses):
    return {name: {"init": guess, "min": 0} for name, guess in guesses.items()}


def config(file, data, model, **rest):
    return {"task": "dynamics", "data": {"file": file, **data}, "model": model, **rest}


def over_seeds(label, settings, seeds):
    runs = [train(settings, f"seed={seed}") for seed in range(seeds)]
    scores = [run.metrics["test"]["rmse"] for run in runs]
    listed = ", ".join(f"{score:.3g}" for score in scores)
    return f"{label}, median of {listed}", median(scores), max(run.seconds for run in runs)


def parameters(label, run):
    for name, one in run.metrics["parameters"].items():
        yield f"{label}, {name}", f"{one['value']:.4g} ± {one['std_error']:.2g}", run.seconds


def pendulum_config(data):
    columns = {"time": "t", "outputs": ["angle", "velocity"]}
    return config(data / "dynamics/pendulum.csv", columns, {"kind": "neural_ode"})


def pendulum(data):
    yield over_seeds("Pendulum, test RMSE", pendulum_config(data), 3)


def torchdiffeq(data):
    """The default number of steps would take torchdiffeq a quarter of an hour."""
    settings = pendulum_config(data) | {"train": {"steps": 30}}
    ours, theirs = (train(settings, f"model.solver.backend={name}") for name in BACKENDS)
    ratio = theirs.about["training_seconds"] / ours.about["training_seconds"]
    yield (
        f"Pendulum, training time on torchdiffeq over that on {ours.about['executor']}",
        ratio,
        theirs.seconds,
    )


def tanks(data):
    settings = config(data / "dynamics/tanks.csv", TANKS, {"kind": "neural_ode", "states": 2})
    yield over_seeds("Tanks, black box, test RMSE (V)", settings, 5)


def tanks_equations(data):
    model = {
        "kind": "equations",
        "parameters": positive(k1=0.05, k2=0.05, k3=0.05, k4=0.05, spill=0.5, lag=4)
        | {"k5": 0, "k6": 0, "k7": 0, "offset": 0},
        "define": {
            "a": "sqrt(max(upper, 0))",
            "b": "sqrt(max(lower, 0))",
            "overflow": "max(upper - 10, 0)",
            "loss": "max(lower + offset - 10, 0)",
        },
        "equations": {
            "pump": "(uEst - pump)/lag",
            "upper": "k4*pump - k1*a + k5*upper - overflow",
            "lower": "k2*a - k3*b + k6*lower + k7*upper + spill*overflow - loss",
        },
        "observe": {"yEst": "min(lower + offset, 10)"},
    }
    run = train(config(data / "dynamics/tanks.csv", TANKS, model))
    yield "Tanks, equations with overflow, test RMSE (V)", run.metrics["test"]["rmse"], run.seconds


def silverbox(data):
    columns = {"dt": 1 / 610.35, "inputs": ["V1"], "outputs": ["V2"], "warmup": 50}
    columns |= {"rows": "40650:105712", "test": {"rows": "100:40575"}}
    run = train(config(data / "dynamics/silverbox.csv", columns, {"kind": "neural_ode", "states": 2}))
    yield "Silverbox, test RMSE (mV)", 1000 * run.metrics["test"]["rmse"], run.seconds


def emps(data):
    columns = {"time": "t", "inputs": ["vir"], "outputs": ["qm"], "warmup": 20}
    columns["test"] = {"file": data / "records/DATA_EMPS_PULSES.mat"}
    run = train(config(data / "records/DATA_EMPS.mat", columns, {"kind": "neural_ode"}))
    yield "EMPS, test RMSE (mm)", 1000 * run.metrics["test"]["rmse"], run.seconds


def remifentanil(data):
    model = {
        "kind": "equations",
        "parameters": positive(CL=2, V1=5, Q2=1, V2=10, Q3=0.1, V3=5)
        | dict.fromkeys(["a1", "a2", "l1", "l2"], 0),
        "define": {
            "cl": "CL*exp(a1*(Age - 40) + l1*(LBM - 55))",
            "v": "V1*exp(a2*(Age - 40) + l2*(LBM - 55))",
        },
        "equations": {
            "c": "Rate - (cl + Q2 + Q3)*c/v + Q2*p/V2 + Q3*q/V3",
            "p": "Q2*(c/v - p/V2)",
            "q": "Q3*(c/v - q/V3)",
        },
        "initial": {"c": 0, "p": 0, "q": 0},
        "observe": {"conc": "c/v"},
    }
    columns = {"group": "ID", "time": "Time", "inputs": ["Rate"], "outputs": ["conc"], **EVERY_ROW}
    columns["covariates"] = ["Age", "LBM"]
    run = train(config(data / "records/remifentanil.csv", columns, model, train={"loss": "log_mse"}))
    rows = pd.read_csv(run.path / "predictions.csv")
    yield "Remifentanil, log-MSE", float((np.log(rows.conc / rows.conc_true) ** 2).mean()), run.seconds


def lynx_hare(data):
    model = {
        "kind": "equations",
        "parameters": positive(alpha=1, beta=0.1, gamma=1, delta=0.1),
        "equations": {"Hare": "alpha*Hare - beta*Hare*Lynx", "Lynx": "delta*Hare*Lynx - gamma*Lynx"},
    }
    columns = {"time": "Year", "outputs": ["Hare", "Lynx"], **EVERY_ROW}
    settings = config(data / "dynamics/lynx_hare.csv", columns, model, train={"loss": "log_mse"})
    yield from parameters("Lynx and hare", train(settings))


def theophylline(data):
    model = {
        "kind": "equations",
        "parameters": positive(ka=1, CL=0.1, V=1),
        "equations": {"gut": "-ka*gut", "body": "ka*gut - CL/V*body"},
        "initial": {"gut": "Dose", "body": 0},
        "observe": {"conc": "body/V"},
    }
    columns = {"group": "Subject", "time": "Time", "outputs": ["conc"], "covariates": ["Dose"], **EVERY_ROW}
    yield from parameters("Theophylline", train(config(data / "dynamics/theophylline.csv", columns, model)))


def phenobarbital(data):
    model = {
        "kind": "equations",
        "parameters": positive(CL=0.01, V=1),
        "equations": {"body": "-CL/V*body"},
        "initial": {"body": 0},
        "observe": {"conc": "body/(V*Wt)"},
    }
    columns = {"group": "Subject", "time": "time", "outputs": ["conc"], "covariates": ["Wt"], **EVERY_ROW}
    columns["impulses"] = {"body": "dose"}
    yield from parameters("Phenobarbital", train(config(data / "dynamics/phenobarbital.csv", columns, model)))


def sine(_):
    with tempfile.TemporaryDirectory() as folder:
        file, x = Path(folder) / "sine.csv", np.linspace(0, 3, 61)
        np.savetxt(file, np.c_[x, np.sin(3 * x)], delimiter=",", header="x,y", comments="")
        for kind in ("lotka_volterra", "riccati", "s_system"):
            run = train(
                config(file, {"time": "x", "outputs": ["y"], **EVERY_ROW}, {"kind": kind, "states": 5})
            )
            yield f"sin 3x, {kind}, MSE", run.metrics["train"]["mse"], run.seconds


def spirals(_):
    columns = {"group": "spiral", "time": "t", "outputs": ["x", "y"], "warmup": 20}
    for kind in ("latent_ode", "rnn"):
        run = train(config("builtin:spirals", columns, {"kind": kind}))
        yield f"Spirals, {kind}, test RMSE after the warm-up", run.metrics["test"]["rmse"], run.seconds


if __name__ == "__main__":
    figures = [pendulum, torchdiffeq, tanks, tanks_equations, silverbox, emps, remifentanil]
    figures += [lynx_hare, theophylline, phenobarbital, sine, spirals]
    main({figure.__name__: figure for figure in figures})
