"""The figures of the dynamics task. DATA_FOLDER holds the files that docs/dynamics.md lists."""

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


def likelihood(label, run):
    return f"{label}, −2 ln L", f"{run.metrics['train']['minus_2_log_likelihood']:.3f}", run.seconds


def varying(**guesses):
    return {name: one | {"varies": True} for name, one in positive(**guesses).items()}


def pheno(data):
    model = {
        "kind": "equations",
        "parameters": varying(CL=0.01, V=1) | {"low": 0.1},
        "define": {"volume": "V*WGT*(1 + where(APGR < 5, low, 0))"},
        "equations": {"body": "-CL*WGT/volume*body"},
        "initial": {"body": 0},
        "observe": {"DV": "body/volume"},
        "noise": {"DV": "proportional"},
    }
    columns = {"layout": "nonmem", "covariates": ["WGT", "APGR"], **EVERY_ROW}
    run = train(config(data / "records/pheno.dta", columns, model))
    yield likelihood("Phenobarbital with effects", run)
    yield from parameters("Phenobarbital with effects", run)
    sizes = [run.metrics["parameters"][name]["spread"] for name in ("CL", "V")]
    sizes.append(run.metrics["noise"]["DV"]["proportional"])
    yield "Phenobarbital with effects, spreads and noise", ", ".join(f"{x:.4f}" for x in sizes), run.seconds


def warfarin(data):
    model = {
        "kind": "equations",
        "parameters": varying(ktr=1, ka=1, CL=0.1, V=10, ec50=0.5, kout=0.05, e0=100)
        | {"emax": {"init": 0.8, "min": 0, "max": 1, "varies": True}},
        "define": {"c": "centre/V"},
        "equations": {
            "depot": "-ktr*depot",
            "gut": "ktr*depot - ka*gut",
            "centre": "ka*gut - CL*c",
            "pca": "e0*kout*(1 - emax*c/(ec50 + c)) - kout*pca",
        },
        "initial": {"depot": 0, "gut": 0, "centre": 0, "pca": "e0"},
        "observe": {"cp": "c"},
        "noise": {"cp": "combined", "pca": "additive"},
    }
    settings = config(data / "records/warfarin.csv", {"layout": "nonmem", **EVERY_ROW}, model)
    yield likelihood("Warfarin", train(settings))


def boehm(data):
    """STAT5A and STAT5B form three dimers, which enter the nucleus (n) and return as monomers."""
    observe = {
        "pSTAT5A_rel": "100*(AB + 2*AA*sp)/(AB + A*sp + 2*AA*sp)",
        "pSTAT5B_rel": "100*(AB + 2*BB*(1 - sp))/(AB + (B + 2*BB)*(1 - sp))",
        "rSTAT5A_rel": "100*(AB + (A + 2*AA)*sp)/(2*AB + (A + 2*AA)*sp + (B + 2*BB)*(1 - sp))",
    }
    dimers = dict.fromkeys(["AB", "AA", "BB", "nAA", "nAB", "nBB"], 0)
    model = {
        "kind": "equations",
        "parameters": positive(deg=0.1, exh=0.01, exo=0.01, imh=0.1, imo=1, kp=1e4),
        "constants": {"cyt": 1.4, "nuc": 0.45, "sp": 0.107},
        "define": {"epo": "1.25e-7*exp(-deg*t)", "v1": "epo*A^2*kp", "v2": "epo*A*B*kp", "v3": "epo*B^2*kp"},
        "equations": {
            "A": "-2*v1 - v2 + nuc/cyt*(2*exo*nAA + exh*nAB)",
            "B": "-2*v3 - v2 + nuc/cyt*(2*exo*nBB + exh*nAB)",
            "AB": "v2 - imh*AB",
            "AA": "v1 - imo*AA",
            "BB": "v3 - imo*BB",
            "nAA": "cyt/nuc*imo*AA - exo*nAA",
            "nAB": "cyt/nuc*imh*AB - exh*nAB",
            "nBB": "cyt/nuc*imo*BB - exo*nBB",
        },
        "initial": {"A": "207.6*0.693", "B": "207.6*(1 - 0.693)"} | dimers,
        "observe": observe,
        "noise": dict.fromkeys(observe, "additive"),
    }
    columns = {"time": "time", "pivot": {"names": "observableId", "values": "measurement"}, **EVERY_ROW}
    yield likelihood("Boehm", train(config(data / "records/boehm.tsv", columns, model)))


def treasury(data):
    model = {
        "kind": "equations",
        "parameters": positive(k=0.5, m=5, s=1),
        "equations": {"Rate": "k*(m - Rate)"},
        "diffusion": {"Rate": "s*sqrt(Rate)"},
        "noise": {"Rate": "none"},
    }
    columns = {"dt": 1 / 252, "outputs": ["Rate"], **EVERY_ROW}
    yield from parameters("Treasury", train(config(data / "series/treasury.csv", columns, model)))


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
    figures += [pheno, warfarin, boehm, treasury, lynx_hare, theophylline, phenobarbital, sine, spirals]
    main({figure.__name__: figure for figure in figures})
