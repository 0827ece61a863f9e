"""Write docs/api.md from the docstrings of the public names."""

import ast
import inspect
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INTRODUCTION = """# API reference

Look up a function or class here, or call `help()` on it. [Working from Python](python.md) has examples.
`scripts/write_api.py` writes this page from the docstrings.
"""
MODULES = (
    "nnode",
    "nnode.ode",
    "nnode.sde",
    "nnode.cde",
    "nnode.nn",
    "nnode.data",
    "nnode.contract",
    "nnode.theory",
    "nnode.errors",
)
RETURNED = ("nnode.runs.sweep:Sweep", "nnode.runs.export:Exported")
"""Classes that public functions return, but that no user has to import."""


def public_objects(module):
    """Yield the name and value of each function and class that `module` exports."""
    defined = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    for name in getattr(module, "__all__", [name for name in defined if name.endswith("Error")]):
        if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(inspect.unwrap(value)):
            yield f"{module.__name__}.{name}", value
    for path in RETURNED if module.__name__ == "nnode" else ():
        home, name = path.split(":")
        yield name, getattr(import_module(home), name)


def markdown(docstring):
    """Return a docstring as Markdown: `Args:` and the like become lists, and examples code blocks."""
    parts = []
    for paragraph in re.split(r"\n\n+", docstring or ""):
        title, _, body = paragraph.partition("\n")
        if re.fullmatch(r"[A-Z]\w+:", title) and body.startswith(" ") and ">>>" not in body:
            entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            named = [re.sub(r"^([*\w]+(?:, [*\w]+)*): ", r"- `\1`: ", entry) for entry in entries]
            parts += [title, "\n".join(named)]
        elif paragraph.startswith(" ") or ">>>" in paragraph:
            parts.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            parts.append(paragraph)
    return "\n\n".join(parts)


def signature(name, function):
    """Return a call with the defaults as the source spells them, which no library version changes."""
    arguments = function.args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({ast.unparse(arguments)})"


def members(definition):
    """Yield an entry for each documented public method, property and field of a class."""
    for node, following in zip(definition.body, [*definition.body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            name = node.name if is_property else signature(node.name, node)
        elif isinstance(node, ast.AnnAssign | ast.Assign) and isinstance(following, ast.Expr):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            text = inspect.cleandoc(following.value.value)
        else:
            continue
        if not name.startswith("_") or name.startswith("__call__"):
            yield f"**`.{name}`** {markdown(text)}"


def heading(name, value):
    return f"class {name}" if inspect.isclass(value) else name


def link(name, value):
    anchor = heading(name, value).lower().replace(".", "").replace(" ", "-")
    return f"[`{name.rpartition('.')[2]}`](#{anchor})"


def entry(name, value):
    definition = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    is_class = isinstance(definition, ast.ClassDef)
    constructors = [node for node in definition.body if getattr(node, "name", "") == "__init__"]
    fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    parts = [f"### {heading(name, value)}"]
    if constructors or not is_class:
        call = signature(definition.name, constructors[0] if is_class else definition)
        parts.append("```text\n" + textwrap.fill(call, 100, subsequent_indent="    ") + "\n```")
    elif fields and hasattr(value, "__dataclass_fields__"):
        parts.append("Fields: " + ", ".join(f"`{field.target.id}`" for field in fields) + ".")
    parts += [markdown(ast.get_docstring(node)) for node in (definition, *constructors)]
    return "\n\n".join(filter(None, [*parts, *(members(definition) if is_class else ())]))


def page():
    seen, contents, sections = set(), [], []
    for module in map(import_module, MODULES):
        objects = [(name, value) for name, value in public_objects(module) if value not in seen]
        seen.update(value for _, value in objects)
        links = (link(name, value) for name, value in objects)
        contents.append(f"| `{module.__name__}` | {', '.join(links)} |")
        sections += [f"## Module {module.__name__}", *(entry(name, value) for name, value in objects)]
    return "\n".join(
        [INTRODUCTION, "| Module | Names |", "|---|---|", *contents, "", "\n\n".join(sections), ""]
    )


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    (ROOT / "docs" / "api.md").write_text(page(), "utf-8")
