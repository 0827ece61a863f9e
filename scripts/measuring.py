"""What the figure scripts share: run a config as a whole process, and print a Markdown table.

A script maps names to functions that take the data folder and yield rows, and calls `main`:

    def concrete(data):
        run = train({"task": "regression", "data": {"file": data / "tables/concrete.csv", ...}, ...})
        yield "Concrete, test RMSE", run.metrics["test"]["rmse"], run.seconds

    main({"concrete": concrete})
"""

import argparse
import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Measured:
    path: Path
    """The run folder, which lasts until the script ends."""
    metrics: dict[str, Any]
    about: dict[str, Any]
    """run.json, with `executor`, `steps` and `training_seconds`."""
    seconds: float
    """The whole process."""


def start(*arguments: object, **options: Any) -> subprocess.Popen:
    """Start `nnode ARGUMENTS` from this checkout."""
    line = [sys.executable, "-m", "nnode", *map(str, arguments)]
    return subprocess.Popen(line, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options)


def command(*arguments: object) -> tuple[str, float]:
    """The standard output and the seconds of `nnode ARGUMENTS`."""
    began = time.perf_counter()
    process = start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output, messages = process.communicate()
    if process.returncode:
        raise RuntimeError(f"nnode {arguments[0]} failed:\n{messages}")
    return output, time.perf_counter() - began


def train(config: dict[str, Any], *overrides: str) -> Measured:
    """Train a config, whose files are given as `Path`s, with `key=value` overrides."""
    folder = Path(tempfile.mkdtemp(prefix="nnode-"))
    atexit.register(shutil.rmtree, folder)
    (folder / "config.yaml").write_text(json.dumps(config, default=lambda path: str(path.absolute())))
    _, seconds = command("train", folder / "config.yaml", *overrides, "--out", folder / "run")
    metrics, about = (
        json.loads((folder / "run" / name).read_bytes()) for name in ("metrics.json", "run.json")
    )
    return Measured(folder / "run", metrics, about, seconds)


def main(figures: dict[str, Callable[[Path], Iterable[tuple[str, object, float]]]]) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER", nargs="?", default=Path())
    parser.add_argument("--only", nargs="+", choices=list(figures), default=list(figures))
    arguments = parser.parse_args()
    print("| Figure | Score | Seconds |\n|---|---|---|")
    for name in arguments.only:
        for label, score, seconds in figures[name](arguments.data.absolute()):
            shown = f"{score:.4g}" if isinstance(score, float) else score
            print(f"| {label} | {shown} | {seconds:.1f} |", flush=True)
