"""Run the tests in a new environment with the lowest, or the newest, versions that pyproject.toml allows.

python scripts/check_versions.py lowest
python3.15 scripts/check_versions.py newest --without onnx

The environment has the Python that runs this script. Arguments that the script does not know go to pytest.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = ("onnx", "parquet")


def requirements(lowest, left_out):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    wanted = project["dependencies"] + [x for name in EXTRAS if name not in left_out for x in optional[name]]
    tools = [x for x in optional["dev"] if not x.startswith("nnode")]
    return [re.sub(r">=([\d.]+).*", r"==\1", x) if lowest else x for x in wanted] + tools


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("versions", choices=["lowest", "newest"])
    parser.add_argument("--without", nargs="+", default=[], choices=EXTRAS, help="extras to leave out")
    parser.add_argument("--keep", type=Path, help="a folder for the environment, in place of a temporary one")
    args, for_pytest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        builder, folder = venv.EnvBuilder(with_pip=True), args.keep or temporary
        builder.create(folder)
        python = builder.ensure_directories(folder).env_exec_cmd
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        # An environment that was kept from an earlier call may have older versions.
        wanted = requirements(args.versions == "lowest", args.without)
        subprocess.run([*install, "--upgrade", "--upgrade-strategy", "eager", *wanted], check=True)
        subprocess.run([*install, "--no-deps", "--editable", ROOT], check=True)
        return subprocess.run([python, "-m", "pytest", "-n", "auto", *for_pytest], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
