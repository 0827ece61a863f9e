"""Run a command in the project's own environment, `.venv`, which is set up first if need be.

python3 scripts/run.py nnode train configs/pendulum.yaml
python3 scripts/run.py pytest
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
VERSION = (ROOT / ".python-version").read_text().strip()


def install(package: str) -> None:
    """Installs the package, unless it was installed since `pyproject.toml` last changed."""
    stamp, wanted = ENVIRONMENT / f"installed-{package}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Setting up {ENVIRONMENT}, which takes a few minutes the first time...", file=sys.stderr)
    if not shutil.which("python", path=PROGRAMS):
        # ONNX Runtime, which checks exported models, has no build for a newer Python than VERSION.
        python = shutil.which(f"python{VERSION}") or sys.executable
        subprocess.run([python, "-m", "venv", ENVIRONMENT], check=True, cwd=ROOT)
    pip = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--editable", package], check=True, cwd=ROOT, stdout=sys.stderr)
    stamp.write_bytes(wanted)


def main(command: list[str]) -> int:
    if not command:
        sys.exit(__doc__)
    try:
        install("." if command[0] in ("nnode", "tensorboard") else ".[dev]")
    except subprocess.CalledProcessError:
        sys.exit(f"The set-up failed; the message above says why. It needs Python {VERSION}.")
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])
    line = [shutil.which(command[0], path=path) or sys.exit(f"{command[0]}: no such command"), *command[1:]]
    os.environ["PATH"] = path
    if os.name != "nt":
        os.execv(line[0], line)  # so that Ctrl-C and other signals reach the command itself
    return subprocess.call(line)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
