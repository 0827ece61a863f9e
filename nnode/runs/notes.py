"""The package's warnings, kept as the notes of a run."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Collector(logging.Handler):
    """Adds each new warning of the creating thread to `notes`. With `echo`, it prints them to stderr too."""

    def __init__(self, notes: list[str], echo: bool) -> None:
        super().__init__(logging.WARNING)
        self.notes, self.echo, self.thread = notes, echo, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and record.getMessage() not in self.notes:
            self.notes.append(record.getMessage())
            if self.echo and logging.lastResort:
                logging.lastResort.handle(record)


@contextmanager
def silenced(level: int) -> Iterator[None]:
    """Within the block, drop every log message up to and including this `level`."""
    before = logging.root.manager.disable
    logging.disable(max(before, level))
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Yield a list that collects nnode's warnings. Without any logging set up, they still reach stderr."""
    logger = logging.getLogger("nnode")
    collector = _Collector([], echo=not logger.hasHandlers())
    logger.addHandler(collector)
    try:
        yield collector.notes
    finally:
        logger.removeHandler(collector)
