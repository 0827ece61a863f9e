"""Write tests/stored/: a small run of each task, with rows and what it predicted for them.

The tests open these runs, to show that the stored format can still be read. Once a format is released,
keep its runs, and add those of the next one.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from measuring import ROOT, command

EXAMPLES = {
    "classification_resnet": 8,
    "density_neural_ode": 8,
    "dynamics_neural_ode": 30,
    "forecast_mlp": 80,
    "pde_mlp": 8,
    "regression_neural_ode": 8,
    "steady_states_mlp": 8,
    "stopping_mlp": 8,
}
"""Configs, each with the number of rows to predict from."""


def main():
    import nnode
    from nnode.runs.folder import FORMAT
    from tests.contract.examples import Example

    for name, rows in EXAMPLES.items():
        example = Example(name)
        folder = ROOT / "tests" / "stored" / f"format-{FORMAT}" / example.task
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as run:
            nnode.train(example.path, example.settings(example.frame), out=run)
            for file in ("config.yaml", "run.json", "model.json", "model.safetensors"):
                shutil.copy(Path(run, file), folder)
        example.inputs[:rows].to_csv(folder / "rows.csv", index=False, float_format="%.6g")
        command("predict", folder, folder / "rows.csv", "--out", folder / "predicted.csv")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
