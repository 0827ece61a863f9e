"""The classes of a target: their labels as the file spells them, and their weights in the loss."""

import logging
import re
from collections import Counter
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from nnode.data import Table
from nnode.data.table import Column, normalized, number_label
from nnode.errors import ConfigError, DataError, not_one_of

log = logging.getLogger(__name__)

MAX_CLASSES = 2000
INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"})
"""Pairs of letters that stand for words, so that their case means nothing."""
EMPTY = -1
"""The class index of a row without a label."""


def _number(label: str) -> float | None:
    """The number that a label spells, unless it would be written back differently, as 007 would."""
    try:
        return float(label) if number_label(float(label)) == label and np.isfinite(float(label)) else None
    except ValueError:
        return None


def _letters(label: str) -> str:
    """Return a label without the spaces, quotes and full stops by which files differ. Signs stay."""
    return re.sub(r"""[\s"'`;:!-]|[.,](?!\d)""", "", re.sub(r"^-|-$", "−", normalized(label)))


def original_labels(labels: list[str]) -> np.ndarray:
    """Return `labels` in the type that they had in the data: integers, floats, booleans or text."""
    if set(labels) == {"False", "True"}:
        return np.array(labels) == "True"
    if any(_number(label) is None for label in labels):
        return np.array(labels, dtype=object)
    return pd.to_numeric(np.array(labels, dtype=object))


def _is_word(label: str) -> bool:
    """Whether the case of a label can be a matter of typing: yes, Yes or YES, but not a, Aa or mW."""
    has_usual_case = label in (label.lower(), label.upper(), label.capitalize(), label.title())
    return has_usual_case and len(set(label.casefold())) > 1


def with_one_spelling(table: Table, target: str) -> Table:
    """Return `table` with the commonest spelling of each word in the column `target` in place of the others.

    Spellings differ in what `normalized` ignores, such as case.
    """
    cells = table.column(target).cells
    if cells is None or table.kind(target) != "text":
        return table
    labels = list(cells.value_counts().sort_values(ascending=False, kind="stable").index)
    spellings: dict[str, str] = {}
    are_initials = {normalized(label) for label in labels} in INITIALS
    merged = {
        label: spellings.setdefault(normalized(label), label) if are_initials or _is_word(label) else label
        for label in labels
    }
    respelled = [f"{label!r} as {merged[label]!r}" for label in labels if merged[label] != label]
    if not respelled:
        return table
    log.warning(f"{table.source}, column {target}: read {', '.join(respelled[:10])}.")
    return table.with_columns(
        {target: Column.of_labels(pd.Categorical(cells.map(merged, na_action="ignore")))}
    )


def check_has_classes(table: Table, target: str) -> None:
    """Refuse a target whose values hardly repeat, which is likely meant for regression."""
    labels, rows = len(table.codes(target, missing=True)[1]), np.count_nonzero(table.present(target))
    if labels > MAX_CLASSES or labels > max(20, rows / 2):
        raise DataError(
            f"{table.source}, column {target} has {labels:,} different values in {rows:,} rows, "
            "which is too many classes. To predict a number, use task: regression."
        )


class Classes(BaseModel, frozen=True):
    """The classes of one target, in sorted order. A class's index is its position in `labels`."""

    target: str
    labels: list[str]
    counts: list[int]
    """The training rows of each class."""

    @classmethod
    def fit(cls, train: Table, target: str) -> Self:
        """Find the classes of the column `target` in the training rows."""
        if train.kind(target) == "number":
            train.values(target, missing=True)  # A damaged cell is an error, not one more class.
        check_has_classes(train, target)
        codes, labels = train.codes(target, missing=True)
        counts = np.bincount(codes[codes != EMPTY])
        place = f"{train.source}, column {target}"
        if len(labels) < 2:
            raise DataError(f"{place} needs two or more classes in its training rows, and has {len(labels)}.")
        spellings: dict[str, str] = {}
        for label in labels:
            if (other := spellings.setdefault(normalized(label), label)) != label:
                log.warning(
                    f"{place}: {other!r} and {label!r} count as different classes. "
                    "If they are one, spell them alike."
                )
                break
        order = np.argsort(original_labels(labels))
        return cls(target=target, labels=[labels[k] for k in order], counts=counts[order].tolist())

    def indices(self, table: Table) -> tuple[np.ndarray, list[str]]:
        """Return each row's class index or `EMPTY`, and the unknown labels, which get the last indices."""
        codes, labels = table.codes(self.target, missing=True)
        found = [self.find(label) for label in labels]
        unknown = [label for label, number in zip(labels, found, strict=True) if number is None]
        extra = iter(range(len(self.labels), len(self.labels) + len(unknown)))
        numbers = [next(extra) if number is None else number for number in found]
        return np.array([*numbers, EMPTY])[codes], unknown

    def check_spelling(self, table: Table) -> None:
        """Refuse held-out rows that spell the classes another way, since all would count as mistakes.

        That is so if a class is absent while a label differs from it in punctuation alone, or if the rows
        have several labels and none is a class.
        """
        numbers, unknown = self.indices(table)
        present = set(np.unique(numbers[numbers != EMPTY]).tolist())
        absent = {_letters(label): label for k, label in enumerate(self.labels) if k not in present}
        respelled = [label for label in unknown if _letters(label) in absent]
        if respelled or 1 < len(unknown) == len(present):
            label = (respelled or unknown)[0]
            row = int(np.argmax(numbers == len(self.labels) + unknown.index(label)))
            theirs = [absent[_letters(label)]] if respelled else self.labels[:5]
            raise DataError(
                f"{table.where(row, self.target)}: the label is {label!r}, but the training rows have "
                f"{', '.join(map(repr, theirs))}. Spell each class the same way in both."
            )

    def find(self, label: str) -> int | None:
        """Return the index of `label`, or of the only class that differs from it in spelling, or None."""
        if label in self._exact:
            return self._exact[label]
        return self._loose.get(normalized(label.removesuffix(".0")))

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    @cached_property
    def _loose(self) -> dict[str, int]:
        """Each class's index by its `normalized` label, unless another class has that too."""
        keys = [normalized(label) for label in self.labels]
        counts = Counter(keys)
        return {key: number for number, key in enumerate(keys) if counts[key] == 1}


def class_weights(choice: str | dict[str, float] | None, targets: list[Classes]) -> list[np.ndarray]:
    """Return each target's weights [classes] for the `data.class_weights` given as `choice`.

    Their mean over the training rows is 1.
    """
    weights = [
        1 / np.array(one.counts) if choice == "balanced" else np.ones(len(one.counts)) for one in targets
    ]
    for label, weight in choice.items() if isinstance(choice, dict) else ():
        numbers = [classes.find(label) for classes in targets]
        if all(number is None for number in numbers):
            known = [label for classes in targets for label in classes.labels][:50]
            raise ConfigError(
                f"data.class_weights: {not_one_of(label, 'a class', known)}", "data.class_weights"
            )
        for own, number in zip(weights, numbers, strict=True):
            if number is not None:
                own[number] = weight
    return [own / np.average(own, weights=one.counts) for own, one in zip(weights, targets, strict=True)]
