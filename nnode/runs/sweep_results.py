"""The result of a sweep: its table, its winner and its columns in TensorBoard."""

import json
import math
import shutil
from contextlib import closing
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from nnode.config.loading import Draft, within
from nnode.runs import hparams, storage
from nnode.runs.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd


def shown(value: Any) -> str:
    """Return a setting's value for a log line."""
    return f"{value:.4g}" if isinstance(value, float) else str(_cell(value))


def _cell(value: Any) -> Any:
    return json.dumps(value, default=str) if isinstance(value, list | dict) else value


def write(
    path: Path, score: str, values: list[dict[str, Any]], outcomes: list[dict[str, Any]]
) -> tuple[pd.DataFrame, str | None]:
    """Write trials.csv and best/. Returns the table, and the name of the winning run or None.

    Each trial has its settings in `values`, and in `outcomes` the `scores` of its runs by name, or an
    `error`.
    """
    import pandas as pd

    from nnode.data import write_csv

    column, rows = f"validation_{score}", []
    for number, (setting, outcome) in enumerate(zip(values, outcomes, strict=True), 1):
        row = {"trial": number, **{key: _cell(value) for key, value in setting.items()}, column: math.nan}
        scores = outcome.get("scores", {})
        if scores and math.isfinite(mean := fmean(scores.values())):
            spread = {"std_over_seeds": stdev(scores.values())} if len(scores) > 1 else {}
            row |= {column: mean, **spread, "run": min(scores, key=scores.__getitem__)}
        else:
            row["note"] = outcome.get("error", "Its score is not finite." if scores else "In progress.")
        rows.append(row)
    table = pd.DataFrame(rows).sort_values(column, kind="stable", ignore_index=True)
    storage.write(path / "trials.csv", write_csv(table))
    if "run" not in table:
        return table, None
    _copy_best(path, table["run"][0])
    runs = [name for outcome in outcomes for name in outcome.get("scores", {})]
    _choose_columns(path, runs, ["seed", *values[0]], column)
    return table, table["run"][0]


def _copy_best(path: Path, winner: str) -> None:
    """Copy the winner to best/. An earlier copy that has been trained further is moved aside, not lost."""
    best, partial, about = path / "best", path / ".best.partial", storage.read_json(path / "sweep.json")
    if best.exists() and about.get("best") == winner:
        return
    shutil.rmtree(partial, ignore_errors=True)
    with storage.writing(best):
        shutil.copytree(path / winner, partial)
    if best.exists():
        earlier = about.get("best", winner)
        if RunFolder(best).read_about() == RunFolder(path / earlier).read_about():
            shutil.rmtree(best)
        else:
            best.rename(path / f"{earlier}-resumed")
    partial.rename(best)
    storage.write(path / "sweep.json", storage.as_json(about | {"best": winner}))


def _choose_columns(path: Path, runs: list[str], searched: list[str], column: str) -> None:
    """Limit TensorBoard's HParams table to the searched settings that varied, and the score."""
    from nnode.training.tensorboard_writer import TensorBoardWriter

    folders = [RunFolder(path / run) for run in runs]
    settings = [
        hparams.row(Draft(run.config).data, run.read_about().get("text_hparams", ())) for run in folders
    ]
    columns = {key: [own.get(key) for own in settings] for each in settings for key in each}
    varying = {
        key: values
        for key, values in columns.items()
        if len(set(values)) > 1 and any(within(key, other) for other in searched)
    }
    shutil.rmtree(path / "tensorboard", ignore_errors=True)
    with closing(TensorBoardWriter(path / "tensorboard")) as writer:
        writer.experiment(varying, [f"final/{column}", f"final/{column.replace('validation', 'train', 1)}"])
