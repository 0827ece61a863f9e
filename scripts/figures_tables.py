"""Regression and classification on public tables."""

from statistics import mean

from measuring import main, train

FAMILIES = ("mlp", "resnet", "neural_ode")


def concrete(data):
    for kind in FAMILIES:
        table = {"file": data / "tables/concrete.csv", "target": "strength"}
        run = train({"task": "regression", "data": table, "model": {"kind": kind}})
        yield f"Concrete, {kind}, test RMSE", run.metrics["test"]["rmse"], run.seconds


def penguins(data):
    for kind in FAMILIES:
        table = {"file": data / "tables/penguins.csv", "target": "species"}
        run = train({"task": "classification", "data": table, "model": {"kind": kind}})
        yield f"Penguins, {kind}, test accuracy", run.metrics["test"]["accuracy"], run.seconds


def splits(data):
    lines = (data / "tables/concrete_raw_test_rows.txt").read_text().splitlines()
    for kind in FAMILIES[:2]:
        runs = []
        for line in lines:
            test = {"rows": [int(row) for row in line.split()]}
            table = {"file": data / "tables/concrete_raw.txt", "target": "column_9", "test": test}
            runs.append(train({"task": "regression", "data": table, "model": {"kind": kind}}))
        score = mean(run.metrics["test"]["rmse"] for run in runs)
        yield f"Concrete, 20 splits, {kind}, mean test RMSE", score, mean(run.seconds for run in runs)


main({figure.__name__: figure for figure in (concrete, penguins, splits)})
