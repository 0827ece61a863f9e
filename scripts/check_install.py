"""Install the last commit from a wheel and from a git URL, make it read-only, and run the README's job.

Dependencies come from the Python that runs this script. Root ignores permissions, so the check also
fails if any file of the installation changed.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def check(source, folder):
    site, work = folder / "site", folder / "work"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, source], check=True)
    work.mkdir()
    rows = [f"{k / 10},{math.cos(k / 10):.5f},{-math.sin(k / 10):.5f}" for k in range(200)]
    (work / "swing.csv").write_text("\n".join(["t,angle,velocity", *rows]))
    before, environment = listing(site), os.environ | {"PYTHONPATH": str(site)}

    def output(*line):
        return subprocess.run(line, cwd=work, env=environment, check=True, stdout=subprocess.PIPE).stdout

    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    try:
        assert str(site) in output(sys.executable, "-c", "import nnode; print(nnode.__file__)").decode()
        nnode = site / "bin" / "nnode"
        assert b"task: dynamics" in output(nnode, "init", "swing.csv")
        print(output(nnode, "train", ROOT / "configs/pendulum.yaml", "--out", "run").decode().splitlines()[0])
        assert len(output(nnode, "predict", "run", "swing.csv").splitlines()) > len(rows) / 2
    finally:
        subprocess.run(["chmod", "-R", "u+w", site], check=True)
    about = json.loads((work / "run" / "run.json").read_bytes())
    assert (about["status"], about["executor"]) == ("finished", "fused"), about
    assert listing(site) == before, f"Wrote into the installation: {listing(site).keys() - before.keys()}"


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, url = Path(name), f"git+{ROOT.as_uri()}"
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, url], check=True)
        for label, source in (("wheel", next(folder.glob("*.whl"))), ("git", url)):
            check(source, folder / label)
            print(f"From {label}, read-only: init, train and predict work.", flush=True)


if __name__ == "__main__":
    main()
