"""Write docs/reference.md from the JSON Schema of configs."""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INTRODUCTION = """# Config reference

Every key of every task. `scripts/write_reference.py` writes this page from the output of `nnode schema`.

Where a default is neither shown nor described, the task chooses it from the data, or the key is unused.
A run's `config.yaml` shows what was chosen. [Training](training.md) explains the file's form and overrides.
"""
TYPES = {"integer": "whole number", "string": "text", "boolean": "true or false", "object": "mapping"}
FORMATS = {"path": "path", "module:name": "import path"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Reference:
    def __init__(self, schema):
        self.definitions = schema["$defs"]
        self.tasks = {
            case["then"]["$ref"].rpartition("/")[2]: case["if"]["properties"]["task"]["const"]
            for case in schema["allOf"]
        }
        self.listed = {}
        """The section in which each key, with its very meaning, first stood."""
        self.linked, self.titles, self.task = [], {}, None

    def title(self, name):
        if name in self.tasks:
            return f"Task {self.tasks[name]}"
        if name not in self.titles:
            last = name.split("__")[-1].removesuffix("Settings")
            first, *rest = re.findall(r"ResNet|[A-Z]+(?![a-z])|[A-Z][a-z]+", last)
            title = " ".join([first, *(word.lower() if word.istitle() else word for word in rest)])
            self.titles[name] = f"{title} of {self.task}" if title in self.titles.values() else title
        return self.titles[name]

    def link(self, name):
        return f"[{self.title(name)}](#{self.title(name).lower().replace(' ', '-')})"

    def kind(self, schema):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            if name not in self.linked:
                self.linked.append(name)
            return self.link(name)
        if members := [member for member in schema.get("anyOf", ()) if member.get("type") != "null"]:
            if len(members) == 2 and members[1].get("items") == members[0]:
                return f"{self.kind(members[0])}, or a list of them"
            return " or ".join(dict.fromkeys(map(self.kind, members)))
        if "enum" in schema or "const" in schema:
            return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
        for key, container in (("items", "list"), ("additionalProperties", "mapping")):
            if schema.get("type") == ("array" if key == "items" else "object"):
                inner = self.kind(schema[key]) if isinstance(schema.get(key), dict) and schema[key] else ""
                return f"{container} ({inner})" if inner else container
        name = FORMATS.get(schema.get("format")) or TYPES.get(schema.get("type"), schema.get("type", "any"))
        bounds = [f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if schema.get(key, 1e12) < 1e9]
        return " ".join([name, ", ".join(bounds)]).strip()

    def section(self, name):
        definition, rows, shared = self.definitions[name], [], {}
        for key, schema in definition["properties"].items():
            if key == "task":
                continue
            home = self.listed.setdefault((key, json.dumps(schema)), name)
            if home != name and key != "kind":
                shared.setdefault(home, []).append(f"`{key}`")
            else:
                default = schema.get("default")
                default = "" if default is None else f"`{json.dumps(default).strip(chr(34))}`"
                default = "required" if key in definition.get("required", ()) else default
                cells = (
                    f"`{key}`",
                    self.kind(schema),
                    default,
                    " ".join(schema.get("description", "").split()),
                )
                rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        parts = [f"#{'#' if name in self.tasks else '##'} {self.title(name)}", definition.get("description")]
        parts.append(rows and "\n".join(["| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows]))
        parts += [f"Also {', '.join(keys)}, as in {self.link(home)}." for home, keys in shared.items()]
        return "\n\n".join(filter(None, parts))

    def sections(self):
        # Regression is the plainest task, so the keys that all share stand under it.
        order = sorted(self.tasks, key=lambda name: self.tasks[name] != "regression")
        yield "Tasks: " + ", ".join(map(self.link, order)) + "."
        done = 0
        for name in order:
            self.task = self.tasks[name]
            yield self.section(name)
            while done < len(self.linked):
                yield self.section(self.linked[done])
                done += 1


def page():
    import nnode

    return "\n".join([INTRODUCTION, "\n\n".join(Reference(nnode.schema()).sections()), ""])


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    (ROOT / "docs" / "reference.md").write_text(page(), "utf-8")
