"""Commands that messages suggest, in a form that the user's shell runs."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from nnode.config.code import Code
from nnode.config.loading import Draft, leaves, within
from nnode.config.run import RunConfig
from nnode.errors import NnodeError
from nnode.runs.configs import RESUMABLE
from nnode.runs.folder import RunFolder


def quoted(word: object) -> str:
    """Return `word` as one argument for a POSIX shell or, on Windows, for both cmd and PowerShell."""
    text = str(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:=/\\-]+", text) else f'"{text}"'


def command(config: RunConfig, *words: object) -> str:
    """Return the nnode command with these arguments, and with --allow-code if `config` needs it."""
    names_code = any(isinstance(value, Code) for _, value in leaves(config))
    return " ".join(["nnode", *map(quoted, words), *["--allow-code"] * names_code])


def resume_advice(path: Path, draft: Draft, config: RunConfig) -> str:
    """Return advice for a user who trains `config` into `path`, where there is a run already.

    It is a sentence with the `nnode resume` command that brings that run to these settings, or "" if no
    resume can. `draft` is what `config` was validated from.
    """
    folder = RunFolder(path)
    try:
        finished, stored = folder.read_about()["status"] == "finished", Draft(folder.config).data
    except NnodeError:
        return ""
    given = config.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude={"sweep"})
    before = dict(leaves(stored))
    changed = [key for key, value in leaves(given) if value is not None and before.get(key) != value]
    if not all(within(key, *RESUMABLE) for key in changed):
        return ""
    overrides = {
        key: value
        for key in RESUMABLE
        if (value := given.get("train", {}).get(key.removeprefix("train."))) is not None
        and any(within(other, key) for other in [*changed, *draft.overridden])
    }
    planned = before.get("train.steps", 0)
    steps = overrides.get("train.steps", planned)
    if steps < planned:
        return ""
    purpose = "continue that run"
    if finished and steps == planned and "train.epochs" not in overrides:
        if changed:
            return ""
        purpose, overrides = "train that run for longer", {"train.steps": 2 * planned}
    arguments = [f"{key}={_as_override(value)}" for key, value in overrides.items()]
    return f"To {purpose}: {command(config, 'resume', path, *arguments)}"


def _as_override(value: Any) -> str:
    """Return a number, a name or a list of names as YAML without quotes."""
    return json.dumps(value, ensure_ascii=False).replace('"', "")
