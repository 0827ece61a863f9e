"""The command line: arguments in, exit code out. Each verb calls the Python function of its name."""

import argparse
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import nnode
from nnode.config.launch import is_main_process
from nnode.errors import NnodeError, RunError
from nnode.runs import storage
from nnode.runs.folder import RunFolder


def _print_run(run: Any) -> None:
    if is_main_process():
        print(run.about.get("verdict", ""))
        print(f"Run folder: {os.path.relpath(run.path) if run.path.is_relative_to(Path.cwd()) else run.path}")


def _print_check(job: dict[str, Any]) -> None:
    rows = f" on {job['rows']:,} examples" if job["rows"] else ""
    print(f"Valid: {job['task']}, {job['weights']:,} weights, {job['steps']:,} steps{rows}.")


def _print_sweep(sweep: Any) -> None:
    print(sweep.table.to_string(index=False, na_rep="", float_format="{:.4g}".format))
    if sweep.best:
        _print_run(sweep.best)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _write_csv(frame: Any, out: Path | None = None) -> None:
    """Write a DataFrame to the file `out`, by default to standard output."""
    from nnode.data import write_csv

    with storage.replacing(out) if out else nullcontext(sys.stdout) as file:
        write_csv(frame, file)


def _check_csv_path(out: Path, inputs: list[Path]) -> None:
    """Refuse an `out` that is one of the command's `inputs`, or whose ending names another format."""
    from nnode.data.reading import FORMATS

    if out.suffix.lower() in (*FORMATS, ".json"):
        raise RunError(f"--out is written as CSV, which {out.name} would hide. Name it {out.stem}.csv.")
    for file in inputs:
        if out.exists() and file.exists() and out.samefile(file):
            raise RunError(f"--out would overwrite {file}. Choose another file.")


def _execute(verb: str, show: Callable[..., None], csv: Path | None = None, **arguments: Any) -> None:
    """Call `nnode.VERB(**arguments)`, and `show` its result. `csv` is the --out of a verb that gives rows."""
    if "overrides" in arguments:
        from nnode.config.loading import parse_overrides

        arguments["overrides"] = parse_overrides(arguments["overrides"])
    if csv:
        data = [Path(arguments["data"])] if "data" in arguments else []
        _check_csv_path(csv, data + RunFolder(arguments["run"]).files)
        show = partial(show, out=csv)
    show(getattr(nnode, verb)(**arguments))


_POSITIONALS: dict[str, dict[str, Any]] = {
    "config": {"metavar": "CONFIG", "help": "a YAML file"},
    "run": {"metavar": "RUN", "help": "a run folder"},
    "data": {"metavar": "DATA", "help": "a table"},
    "count": {"metavar": "COUNT", "type": int, "help": "how many rows"},
    "overrides": {
        "metavar": "key=value",
        "nargs": "*",
        "default": [],
        "help": "overrides, such as train.lr=3e-4; init takes only task and reading settings",
    },
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nnode",
        description="Train feedforward, residual and Neural ODE models from a short YAML config.",
    )
    parser.add_argument("--version", action="version", version=f"nnode {nnode.__version__}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def verb(name: str, show: Callable, summary: str, *positionals: str) -> argparse.ArgumentParser:
        command = verbs.add_parser(name, help=summary, description=summary)
        command.set_defaults(verb=name, show=show)
        for positional in positionals:
            command.add_argument(positional, **_POSITIONALS[positional])
        if {"config", "run"} & set(positionals):
            command.add_argument(
                "--allow-code", action="store_true", help="import the Python code that the config names"
            )
        return command

    init = verb(
        "init",
        partial(print, end=""),
        "say how a table was read, and print a config for it",
        "data",
        "overrides",
    )
    init.add_argument(
        "--target", action="append", metavar="COLUMN", help="a column to predict; may be repeated"
    )
    verb("check", _print_check, "validate a config and its data without training", "config", "overrides")
    train = verb("train", _print_run, "train a model into a run folder", "config", "overrides")
    train.add_argument("--out", metavar="RUN", type=Path, help="default: a new folder under runs/")
    verb("resume", _print_run, "finish an interrupted run, or train it for longer", "run", "overrides")
    predict = verb("predict", _write_csv, "write a run's predictions for a table as CSV", "run", "data")
    predict.add_argument(
        "--interval",
        metavar="LEVEL",
        type=float,
        help="add NAME_lower and NAME_upper, which hold a new observation with this probability, such as 0.9",
    )
    predict.add_argument("--out", dest="csv", metavar="FILE", type=Path, help="default: standard output")
    verb("evaluate", _print_json, "print a run's scores on a table as JSON", "run", "data")
    sample = verb("sample", _write_csv, "write new rows drawn from a density model as CSV", "run", "count")
    sample.add_argument("--seed", metavar="N", type=int, default=0, help="default: 0")
    sample.add_argument("--out", dest="csv", metavar="FILE", type=Path, help="default: standard output")
    sweep = verb(
        "sweep",
        _print_sweep,
        "search settings on validation data; the winner is DIR/best",
        "config",
        "overrides",
    )
    sweep.add_argument(
        "--out", metavar="DIR", type=Path, help="continues a sweep that is there; default: under runs/"
    )
    export = verb("export", print, "write a run's model for use without nnode", "run")
    export.add_argument("--out", metavar="FILE", type=Path, required=True, help="a .onnx or .pt2 file")
    verb("schema", _print_json, "print the JSON Schema of configs, for editors")
    return parser


def console() -> NoReturn:
    """Run the `nnode` command, and exit with its code.

    It avoids full garbage collections: scanning torch's many objects takes a third of a short command.
    """
    if sys.argv[1:2] in (["train"], ["resume"]):
        # Training needs the young generations collected. The oldest waits until after the imports.
        gc.set_threshold(*gc.get_threshold()[:2], 200)
    elif sys.argv[1:2] != ["sweep"]:  # a sweep must free the model of each trial
        gc.disable()
    # Configs and CSV are UTF-8 even where the locale is not.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    code = main()
    gc.freeze()  # skips the collection at exit
    sys.exit(code)


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's.

    Returns 0; 2 after printing an error; 130 after Ctrl-C; or 141 if standard output was closed.
    """
    parser = _parser()
    # argparse alone refuses an override that follows an option.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides = [*arguments.overrides, *rest]
    logger, handler = logging.getLogger("nnode"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    try:
        _execute(**vars(arguments))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (NnodeError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            print(f"{error.filename} cannot be used: {error.strerror}.", file=sys.stderr)
        else:
            print(error, file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        # torch has no class of its own for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        print("There is not enough memory. Use a smaller model, batch or table.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0
