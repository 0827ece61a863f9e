"""Commands that messages suggest, in a form that the user's shell runs."""

import re
import shlex
import sys

from nnode.config.code import Code
from nnode.config.loading import leaves
from nnode.config.run import RunConfig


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
