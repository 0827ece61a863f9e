"""report.html: one page that needs no network. All text from the user's files is HTML-escaped."""

import base64
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2


def number(value: Any) -> str:
    """Return a value as the report shows it: a number to four digits, and a dash for none."""
    if value is None or isinstance(value, jinja2.Undefined):
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(number, value))
    return (
        f"{value:,}" if isinstance(value, int) else f"{value:.4g}" if isinstance(value, float) else str(value)
    )


def _table(rows: dict[str, Any], nested: Any = dict | list) -> dict[str, Any]:
    """Return named rows of scores as a table for the template, without values of the `nested` types."""
    rows = {name: row if isinstance(row, dict) else {"value": row} for name, row in rows.items() if row != {}}
    columns = [key for row in rows.values() for key, value in row.items() if not isinstance(value, nested)]
    return {"columns": list(dict.fromkeys(columns)), "rows": rows}


@cache
def _template() -> jinja2.Template:
    """Return the compiled template. Compiling it takes a third of a tiny run, so a sweep does it once."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number
    return environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))


def render(
    about: dict[str, Any], metrics: dict[str, Any], pictures: list[tuple[str, bytes]], config: str
) -> str:
    """Return the page, from run.json (`about`), metrics.json, (title, PNG) pairs and the config's YAML."""
    parts = {part: metrics[part] for part in ("test", "validation", "train") if metrics.get(part)}
    scores = {f"model, {part}": values for part, values in parts.items()}
    baselines = {f"baseline: {name}": values for name, values in (metrics.get("baselines") or {}).items()}
    main_part = next(iter(parts), "")
    return _template().render(
        about=about,
        scores=_table(dict(list(scores.items())[:1]) | baselines | scores),
        main_part=main_part,
        per_output=_table(parts.get(main_part, {}).get("per_output", {})),
        parameters=_table(metrics.get("parameters") or {}, nested=dict),
        noise=_table(metrics.get("noise") or {}),
        pictures=[(title, base64.b64encode(png).decode()) for title, png in pictures],
        config=config,
    )
