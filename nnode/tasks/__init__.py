"""The registry of tasks. A task is a folder here, found by its two files.

`settings.py` defines `Config`, a `RunConfig`, and imports no torch; nor does the folder's `__init__.py`.
`task.py` sets `TASK` to its `nnode.contract.Task` subclass.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnode.config.run import RunConfig
    from nnode.contract import Task


def names() -> list[str]:
    """Return the names of the built-in tasks."""
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/settings.py"))


def config_class(name: str) -> type[RunConfig]:
    """Return the settings class of a built-in task, without importing torch."""
    return import_module(f"{__name__}.{name}.settings").Config


def task_class(name: str) -> type[Task]:
    """Return the `Task` subclass of a built-in task."""
    return import_module(f"{__name__}.{name}.task").TASK
