"""Writing a trained task's model, scores, predictions and report into its run folder."""

import json
from typing import Any

from nnode.config import document
from nnode.contract import Task
from nnode.data import write_csv
from nnode.runs import figures, hparams, integrity, report, storage
from nnode.runs.configs import as_data
from nnode.runs.folder import RunFolder
from nnode.runs.job import Job
from nnode.training.phase import evaluating
from nnode.training.tensorboard_writer import TensorBoardWriter

PARTS = ("train", "validation", "test")


def write_model(task: Task, folder: RunFolder, about: dict[str, Any]) -> None:
    """Write model.json and model.safetensors, and add their hashes to `about` and to run.json."""
    fitted, (weights, checksum) = storage.as_json(task.fitted), storage.as_safetensors(task.state_dict())
    hashes = {"model_hashes": integrity.model_hashes(json.loads(fitted), checksum)}
    # With run.json first, a kill between two of these replacements leaves a model that is refused.
    storage.write_together(
        {folder.about: storage.as_json(about | hashes), folder.fitted: fitted, folder.weights: weights}
    )
    about |= hashes


def _without_empty(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the keys whose value is None or empty."""
    return {
        key: _without_empty(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value not in (None, [], {})
    }


def write_results(
    job: Job, folder: RunFolder, writer: TensorBoardWriter, about: dict[str, Any], notes: list[str]
) -> None:
    """Write the model, scores, predictions, figures and report.

    `about`, the contents of run.json, gains the model's hashes, the verdict and the warnings `notes`.
    """
    with evaluating(job.task):
        results = job.task.results()
    write_model(job.task, folder, about)
    metrics = storage.finite(results.metrics)
    storage.write(folder.metrics, storage.as_json(metrics))
    for name, table in {"predictions": results.predictions, **results.tables}.items():
        if table is not None:
            storage.write(folder.path / f"{name}.csv", write_csv(table))

    record, config = job.loop.record, as_data(job.config)
    pictures = [
        (plot.title, figures.draw(plot)) for plot in [*results.plots, figures.learning_curve(record.history)]
    ]
    for title, png in pictures[:-1]:  # TensorBoard draws the learning curve itself.
        writer.image(f"figures/{title}", png, record.steps)
    scores = {
        f"final/{part}_{name}": value for part in PARTS for name, value in (metrics.get(part) or {}).items()
    }
    writer.scalars(
        {name: value for name, value in scores.items() if isinstance(value, int | float)}, record.steps
    )
    writer.hparams(hparams.row(config, about.get("text_hparams", ()), job.task.rows), str(folder.path))
    writer.text("verdict", "\n".join([results.verdict, *notes]), record.steps)

    about |= {"verdict": results.verdict, "notes": notes}
    storage.write(
        folder.report, report.render(about, metrics, pictures, document.dump(_without_empty(config)))
    )
