"""Spreadsheets. A sheet's rows become CSV records, so that header and kinds are found as in a text file."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from pathlib import Path

from nnode.data.cells import RawTable, Record, join_cells
from nnode.data.context import ReadContext
from nnode.data.delimited import UNIT_SEPARATOR
from nnode.data.limits import check_archive
from nnode.data.parsing import read_records
from nnode.data.table import normalized, number_label
from nnode.errors import DataError

_BREAKS = str.maketrans(dict.fromkeys(f"\r\n\0{UNIT_SEPARATOR}", " "))


def read_workbook(path: Path, context: ReadContext) -> RawTable:
    """Read the sheet that `data.sheet` names, or else the one with the config's columns.

    Among equals, a visible sheet goes before a hidden one, and then the larger.
    """
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    check_archive(path)
    with CalamineWorkbook.from_path(path) as book:
        names, chosen = book.sheet_names, context.required("sheet")
        visible = {sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible}
        if chosen is not None:
            name = str(chosen) if str(chosen) in names else dict(enumerate(names)).get(chosen)
            if name is None:
                raise DataError(f"{path.name} has no sheet {chosen}. Its sheets are: {', '.join(names)}.")
            names = [name]
        sheets = {
            name: sheet
            for name in names
            if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height
        }
    if not sheets:
        raise DataError(
            f"{path.name} is empty." if chosen is None else f"{path.name}: sheet {chosen} is empty."
        )
    wanted = {normalized(name) for name in context.settings.possible_columns()}

    def preference(name: str) -> tuple[int, bool, int]:
        top = {normalized(str(cell)) for row in sheets[name].to_python(nrows=30) for cell in row}
        return len(wanted & top), name in visible, sheets[name].height * sheets[name].width

    name = context.chosen["sheet"] = max(sheets, key=preference)
    if len(sheets) > 1:
        context.note(f"Read sheet {name}, of {', '.join(sheets)}. Set data.sheet for another.")
    context.line_word = "row"

    def records() -> Iterator[Record]:
        comments = 0
        # The empty rows above a table far down the sheet would fill the part in which the header is sought.
        empty_rows, _ = sheets[name].start or (0, 0)
        for number, row in islice(enumerate(sheets[name].iter_rows(), 1), empty_rows, None):
            record = join_cells(map(_text, row), UNIT_SEPARATOR)
            if record.startswith(("# ", '"# ')):
                comments += 1
            else:
                yield number, record if record.strip() else ""
        context.note_comments(comments)

    return read_records(records, UNIT_SEPARATOR, context)


def _text(cell: object) -> str:
    """Return a cell as text on one line. A duration becomes seconds."""
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    return number_label(cell) if isinstance(cell, float) else str(cell).translate(_BREAKS)
