"""The errors that nnode raises on purpose. Each carries one message that a user can act on."""


class NnodeError(Exception):
    """A mistake or failure that the command line reports without a traceback."""


class ConfigError(NnodeError, ValueError):
    """A setting is unknown, of the wrong type or at odds with another.

    `key` is its dotted path, from which the loader adds the file and line.
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class DataError(NnodeError, ValueError):
    """A table cannot be read, or does not hold what the config says."""


class FormulaError(NnodeError, ValueError):
    """A formula cannot be parsed, or uses an unknown name."""


class ModelError(NnodeError, ValueError):
    """A network or construction that the mathematics does not allow."""


class TrainingError(NnodeError, RuntimeError):
    """Training cannot go on."""


class RunError(NnodeError):
    """A run folder is missing, damaged or in the way."""


class UsageError(NnodeError, ValueError):
    """The solver was called with arguments that do not fit together."""


class SolverError(NnodeError, AssertionError, RuntimeError):
    """A solve or its gradient failed. Programs written for torchdiffeq catch `AssertionError`."""
