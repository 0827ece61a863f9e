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


@pytest.fixture(autouse=True)
def trees(request, monkeypatch):
    """The trees take much of a tiny run's time, so only the tests that read their scores fit them."""
    readers = ("trees", "baseline", "roc_curve", "quantile", "each_family_learns")
    if not any(word in request.node.name for word in readers):
        monkeypatch.setattr("nnode.tasks.supervised.task.fit_trees", lambda *arguments, **settings: None)
