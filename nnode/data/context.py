"""The state that the steps of reading one table share: the settings, and what was decided so far."""

from dataclasses import dataclass, field
from typing import Any

from nnode.config.data import Reading
from nnode.errors import counted


@dataclass
class ReadContext:
    """The settings for one table, and the choices and notes that reading it produces."""

    source: str
    """The table's name in messages."""
    settings: Reading
    original: bool
    """Whether this is the file that the settings were written for. Another, such as one to predict from, may
    be saved differently, so its format is detected and the settings decide only what is ambiguous."""
    line_word: str = "line"
    """What messages call a position: a line of text, or a row of a sheet or DataFrame."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """The detected choices, as the settings that would repeat them."""
    notes: list[str] = field(default_factory=list)
    """Sentences that tell the user what was skipped or converted."""

    def required(self, key: str) -> Any:
        """Return the setting `key` if this file must be read with it, or None if it is to be detected."""
        return getattr(self.settings, key) if self.original else None

    @property
    def point_is_decimal(self) -> bool:
        """Whether 1.234 cannot mean 1234, as in comma-separated text and in formats that store numbers."""
        return self.chosen.get("separator", ",") == ","

    def note(self, sentence: str) -> None:
        """Add a note, unless an earlier pass over the file already has."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    def note_comments(self, count: int) -> None:
        """Note that `count` comment lines were skipped, if there were any."""
        if count:
            self.note(f"Skipped {counted(count, 'comment line')}.")

    def note_skipped(self, lines: list[int], what: str) -> None:
        """Note that these consecutive `lines`, if there are any, were skipped as `what`, say "a title"."""
        if lines:
            span = f"s {lines[0]} to {lines[-1]}" if len(lines) > 1 else f" {lines[0]}"
            self.note(f"Skipped {self.line_word}{span} as {what}.")

    def at(self, line: int) -> str:
        """Return the start of a message about a line: `a.csv, line 7`."""
        return f"{self.source}, {self.line_word} {line}"
