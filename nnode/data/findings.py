"""What the reader is told about a file, and what it decides on its way through it."""

from dataclasses import dataclass, field
from typing import Any

from nnode.config.data import Reading


@dataclass
class Findings:
    source: str
    """The file's name in messages."""
    settings: Reading
    binding: bool
    """Whether the settings were written for this file. If not, they decide only what it leaves open."""
    line_word: str = "line"
    reading: dict[str, Any] = field(default_factory=dict)
    """The settings that repeat each choice."""
    notes: list[str] = field(default_factory=list)

    def given(self, key: str) -> Any:
        """The setting that this file must be read with, or None."""
        return getattr(self.settings, key) if self.binding else None

    @property
    def trusts_points(self) -> bool:
        """Whether the format leaves no room for 1.234 to mean a thousand."""
        return self.reading.get("separator", ",") == ","

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def at(self, line: int) -> str:
        return f"{self.source}, {self.line_word} {line}"

    def skipped(self, lines: list[int], what: str) -> None:
        if lines:
            span = f"s {lines[0]} to {lines[-1]}" if len(lines) > 1 else f" {lines[0]}"
            self.note(f"Skipped {self.line_word}{span} as {what}.")


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
