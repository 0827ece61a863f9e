"""Regression and classification on public tables."""

from statistics import mean, stdev

from measuring import main, train

FAMILIES = ("mlp", "resnet", "neural_ode")


def _regression(label, table):
    for kind in FAMILIES:
        run = train({"task": "regression", "data": table, "model": {"kind": kind}})
        yield f"{label}, {kind}, test RMSE", run.metrics["test"]["rmse"], run.seconds
        yield f"{label}, {kind}, coverage of the 90% interval", run.metrics["test"]["coverage"], 0
    yield f"{label}, trees baseline", run.metrics["baselines"]["trees"]["rmse"], 0


def concrete(data):
    return _regression("Concrete", {"file": data / "tables/concrete.csv", "target": "strength"})


def houses(data):
    files = {"file": data / "tables/housing_train.csv", "test": {"file": data / "tables/housing_test.csv"}}
    return _regression("Houses", files | {"target": "median_house_value"})


def penguins(data):
    for kind in FAMILIES:
        table = {"file": data / "tables/penguins.csv", "target": "species"}
        run = train({"task": "classification", "data": table, "model": {"kind": kind}})
        yield f"Penguins, {kind}, test accuracy", run.metrics["test"]["accuracy"], run.seconds
    yield "Penguins, trees baseline", run.metrics["baselines"]["trees"]["accuracy"], 0


def splits(data):
    lines = (data / "tables/concrete_raw_test_rows.txt").read_text().splitlines()
    for kind in FAMILIES[:2]:
        runs = []
        for line in lines:
            test = {"rows": [int(row) for row in line.split()]}
            table = {"file": data / "tables/concrete_raw.txt", "target": "column_9", "test": test}
            runs.append(train({"task": "regression", "data": table, "model": {"kind": kind, "members": 1}}))
        errors = [run.metrics["test"]["rmse"] for run in runs]
        score = f"{mean(errors):.2f} ± {stdev(errors) / len(errors) ** 0.5:.2f}"
        yield (
            f"Concrete, 20 splits, {kind}, mean test RMSE ± standard error",
            score,
            mean(run.seconds for run in runs),
        )


main({figure.__name__: figure for figure in (concrete, houses, penguins, splits)})
