"""The file in which Optuna records a sweep's trials: one JSON object on each line."""

import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages.journal import BaseJournalBackend

from nnode.errors import RunError
from nnode.runs import storage


def _record(line: bytes) -> dict[str, Any] | None:
    """Return the record in `line`, or None if it holds no whole one."""
    # Optuna's own backend, which earlier releases used, appends straight after half a record. The record
    # that counts is then the one that starts last.
    start = max(line.rfind(b'{"op_code":'), 0)
    try:
        record = json.loads(line[start:])
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


class Journal(BaseJournalBackend):
    """The journal in `path`, which workers share under `lock`.

    A kill or a full disk can leave half a record at the end. No worker has acted on it, so reading ignores it
    and the next write replaces it.
    """

    def __init__(self, path: Path, lock: FileLock) -> None:
        self.path, self.lock = path, lock
        path.touch()

    def _whole_lines(self) -> list[bytes]:
        """Return the file's lines, without any incomplete records at its end."""
        lines = self.path.read_bytes().split(b"\n")[:-1]
        while lines and _record(lines[-1]) is None:
            lines.pop()
        return lines

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        """Return the records from this index on."""
        with self.lock:
            lines = self._whole_lines()
        records = []
        for number, line in enumerate(lines[log_number_from:], log_number_from + 1):
            # Trials are numbered by their order here, so skipping a record would mix them up.
            if (record := _record(line)) is None:
                raise RunError(
                    f"{self.path} is damaged in line {number}. Restore it, or choose another --out."
                )
            records.append(record)
        return records

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Add records after the last whole one."""
        with self.lock, storage.writing(self.path), self.path.open("r+b") as file:
            file.seek(sum(len(line) + 1 for line in self._whole_lines()))
            file.truncate()
            file.writelines(json.dumps(log).encode() + b"\n" for log in logs)
            file.flush()
            os.fsync(file.fileno())
