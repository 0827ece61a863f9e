"""Gray-Scott: 1,000 simulated parameters to learn from, and 600 others. The data folder is not read."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import ROOT, main, train

sys.path.insert(0, str(ROOT))
from nnode.data.builtin import gray_scott


def states(_):
    rng = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        seen, unseen = Path(folder) / "seen.csv", Path(folder) / "unseen.csv"
        for path, points in ((seen, 1000), (unseen, 600)):
            pd.DataFrame(gray_scott(rng, points)).to_csv(path, index=False)
        columns = {"parameters": ["f", "k"], "states": ["u", "v"], "stable": "stable"}
        run = train({"task": "steady_states", "data": {"file": seen, **columns, "test": {"file": unseen}}})
    for name, score in run.metrics["test"].items():
        yield (
            f"Gray-Scott, {name} (nearest: {run.metrics['baselines']['nearest'][name]:.4g})",
            score,
            run.seconds,
        )


main({"gray_scott": states})
