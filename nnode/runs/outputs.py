"""What a trained task leaves in its run folder."""

import io
from typing import Any

from nnode.config import document
from nnode.config.loading import leaves
from nnode.contract import Task
from nnode.runs import figures, report, storage
from nnode.runs.configs import as_data
from nnode.runs.folder import RunFolder
from nnode.runs.job import Job
from nnode.training.phase import evaluating
from nnode.training.tensorboard_writer import TensorBoardWriter

PARTS = ("train", "validation", "test")


def write_model(task: Task, folder: RunFolder) -> None:
    """Write model.json and model.safetensors."""
    storage.write(folder.fitted, storage.as_json(task.fitted))
    storage.write_tensors(folder.weights, task.state_dict())


def hparams(config: dict[str, Any]) -> dict[str, bool | float | str]:
    """Return a config by dotted key for TensorBoard's HParams table, with each list joined into one text."""
    flat: dict[str, list[Any]] = {}
    for key, value in leaves(config):
        parts = key.split(".")
        cut = next((index for index, part in enumerate(parts) if part.isdigit()), len(parts))
        if value is not None:
            flat.setdefault(".".join(parts[:cut]), []).append(value)
    return {
        key: values[0] if len(values) == 1 else ", ".join(map(str, values)) for key, values in flat.items()
    }


def _without_empty(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without its unset keys."""
    return {
        key: _without_empty(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value not in (None, [], {})
    }


def write_results(
    job: Job, folder: RunFolder, writer: TensorBoardWriter, about: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    """Write the model, scores, predictions, figures and report. Returns the entries to add to run.json."""
    with evaluating(job.task):
        results = job.task.results()
    write_model(job.task, folder)
    metrics = storage.finite(results.metrics)
    storage.write(folder.metrics, storage.as_json(metrics))
    if results.predictions is not None:
        from nnode.data import write_csv

        text = io.StringIO()
        write_csv(results.predictions, text)
        storage.write(folder.predictions, text.getvalue())
    for name, table in results.tables.items():
        storage.write(folder.path / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))

    record, config = job.loop.record, as_data(job.config)
    pictures = [(plot.title, figures.draw(plot)) for plot in [*results.plots, figures.curve(record.history)]]
    for title, png in pictures[:-1]:
        writer.image(f"figures/{title}", png, record.steps)
    scores = {
        f"final/{part}_{name}": value for part in PARTS for name, value in (metrics.get(part) or {}).items()
    }
    writer.scalars(
        {name: value for name, value in scores.items() if isinstance(value, int | float)}, record.steps
    )
    writer.hparams(hparams(config), str(folder.path))
    writer.text("verdict", "\n".join([results.verdict, *notes]), record.steps)

    gained = {"verdict": results.verdict, "notes": notes}
    storage.write(
        folder.report, report.render(about | gained, metrics, pictures, document.dump(_without_empty(config)))
    )
    return gained
