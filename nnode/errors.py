"""The errors that nnode raises on purpose, each with one message to act on, and phrases for messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_NAMES = 40


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, for a message: `1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def closest_name(word: object, known: Iterable[str]) -> str | None:
    """Return the name in `known` of which `word` is most likely a misspelling, or None. Case is ignored."""
    by_lower_case = {name.lower(): name for name in known}
    # The comparison takes quadratic time, so a long text that is no name at all is cut short.
    matches = get_close_matches(str(word).lower()[:100], by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """Return a sentence that suggests the name in `known` closest to `word`, or lists them if none is close.

    >>> did_you_mean("rleu", ["relu", "tanh"])
    'Did you mean relu?'
    >>> did_you_mean("sine", ["relu", "tanh"])
    'Choose from relu, tanh.'
    """
    names = list(dict.fromkeys(known))
    if closest := closest_name(word, names):
        return f"Did you mean {closest}?"
    listed = ", ".join(names[:MAX_LISTED_NAMES]) + (", .." if len(names) > MAX_LISTED_NAMES else "")
    return f"Choose from {listed}." if names else "There is none to choose from."


def not_one_of(word: object, what: str, known: Iterable[str]) -> str:
    """Return the message for a `word` that is not among the `known` names.

    >>> not_one_of("rleu", "an activation", ["relu", "tanh"])
    "'rleu' is not an activation. Did you mean relu?"
    """
    return f"{word!r} is not {what}. {did_you_mean(word, known)}"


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
    """A network cannot be built or run as it was specified."""


class TrainingError(NnodeError, RuntimeError):
    """Training cannot continue, as when the loss diverges."""


class RunError(NnodeError):
    """A run folder is missing, damaged or in the way."""


class UsageError(NnodeError, ValueError):
    """The solver was called with arguments that do not fit together."""


class SolverError(NnodeError, AssertionError, RuntimeError):
    """A solve or its gradient failed. Programs written for torchdiffeq catch `AssertionError`."""
