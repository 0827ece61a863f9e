from itertools import count

import pytest

import nnode


@pytest.fixture
def fit(tmp_path, no_figures):
    """Trains a small model. Keywords go to `data`, and `settings` holds dotted keys."""
    runs = count()

    def train(task, file, target, settings=None, **data):
        config = {"task": task, "data": {"file": file, "target": target, **data}}
        small = {"model.width": 16, "train.steps": 150} | (settings or {})
        return nnode.train(config, small, out=tmp_path / f"run{next(runs)}")

    return train
