"""TensorBoard event files, written without a background thread so that a full disk is an ordinary error."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from nnode.training.record import Progress


class TensorBoardWriter:
    """Writes one new event file in `folder`. As an observer of training, it logs each entry's scalars."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.nnode.{os.getpid()}"
        self.records = RecordWriter(self.path.open("wb"))
        self._write(Event(file_version="brain.Event:2"))

    def __call__(self, progress: Progress) -> None:
        self.scalars(progress.scalars, progress.step)

    def scalars(self, scalars: dict[str, float], step: int) -> None:
        """Log numbers by their tags."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def image(self, tag: str, png: bytes, step: int) -> None:
        """Log the contents of a PNG file, whose header holds its size."""
        width, height = int.from_bytes(png[16:20]), int.from_bytes(png[20:24])  # from the IHDR chunk
        rgba = 4
        image = Summary.Image(width=width, height=height, colorspace=rgba, encoded_image_string=png)
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def text(self, tag: str, text: str, step: int) -> None:
        """Log plain text. TensorBoard reads Markdown, in which an indented block stays as it is."""
        block = "".join(f"    {line}\n" for line in text.splitlines())
        self._write(Event(step=step, summary=text_pb(tag, block)))

    def hparams(self, settings: dict[str, bool | float | str], name: str) -> None:
        """Add a row called `name`, with these settings, to the HParams table."""
        session = plugin_data_pb2.SessionStartInfo(group_name=name, start_time_secs=time.time())
        for key, value in settings.items():
            kind = {bool: "bool_value", str: "string_value"}.get(type(value), "number_value")
            setattr(session.hparams[key], kind, value)
        self._hparams_entry(metadata.SESSION_START_INFO_TAG, session_start_info=session)

    def experiment(self, settings: dict[str, list[Any]], tags: list[str]) -> None:
        """Declare the columns of the HParams table: settings with their values, and scalars' tags."""
        experiment = api_pb2.Experiment()
        for key, values in settings.items():
            present = {value for value in values if value is not None}
            if all(type(value) in (int, float) for value in present):
                experiment.hparam_infos.add(name=key, type="DATA_TYPE_FLOAT64")
            else:
                # With its values listed, a column is filtered by check boxes. Without, it is filtered by a
                # regular expression, which raises on a boolean.
                kind = "BOOL" if all(type(value) is bool for value in present) else "STRING"
                column = experiment.hparam_infos.add(name=key, type=f"DATA_TYPE_{kind}")
                column.domain_discrete.extend(sorted(present, key=str))
        for tag in tags:
            experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag))
        self._hparams_entry(metadata.EXPERIMENT_TAG, experiment=experiment)

    def _hparams_entry(self, tag: str, **content: Any) -> None:
        about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
        entry = Summary.Value(tag=tag, metadata=about, tensor=metadata.NULL_TENSOR)
        self._write(Event(summary=Summary(value=[entry])))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            self.records.write(event.SerializeToString())
            self.records.flush()
        except OSError as error:
            error.filename = self.path  # The error of a full disk names no file.
            raise

    def close(self) -> None:
        """Close the file. Each event was flushed, so an error here only repeats that of a failed write."""
        with suppress(OSError):
            self.records.close()
