"""The package's warnings, kept as the notes of a run."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Collector(logging.Handler):
    def __init__(self, notes: list[str], echo: bool) -> None:
        super().__init__(logging.WARNING)
        self.notes, self.echo, self.thread = notes, echo, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread and record.getMessage() not in self.notes:
            self.notes.append(record.getMessage())
            if self.echo and logging.lastResort:
                logging.lastResort.handle(record)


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
