"""Write tests/stored/: a small run of each task, with rows and what it predicted for them.

The tests open these runs, to show that the stored format can still be read. Once a format is released,
its folder never changes: a task that is not in it gets its run in `unreleased`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from measuring import ROOT, command

STORED = ROOT / "tests" / "stored"
ROWS = {"dynamics": 30, "forecast": 80, "sequences": 60}
"""How many rows a task predicts from, where eight are too few."""


def main():
    import nnode
    from nnode.runs.folder import FORMAT
    from tests.contract.examples import ONE_OF_EACH_TASK, Example

    for name in ONE_OF_EACH_TASK:
        example = Example(name)
        if (STORED / f"format-{FORMAT}" / example.task).exists():
            continue
        folder = STORED / "unreleased" / example.task
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as run:
            nnode.train(example.path, example.settings(example.frame), out=run)
            for file in ("config.yaml", "run.json", "model.json", "model.safetensors"):
                shutil.copy(Path(run, file), folder)
        rows = example.inputs[: ROWS.get(example.task, 8)]
        rows.to_csv(folder / "rows.csv", index=False, float_format="%.6g")
        command("predict", folder, folder / "rows.csv", "--out", folder / "predicted.csv")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
