import itertools

import pytest

import nnode


@pytest.fixture
def fit(tmp_path, no_figures):
    count = itertools.count()

    def fit(frame, steps=6, model=None, train=None, **data):
        config = {
            "task": "forecast",
            "data": {"file": frame, "target": "y", **data},
            "model": {"kind": "mlp", "width": 16, **(model or {})},
            "train": {"steps": steps, "validate_every": max(steps // 3, 1), "average": 0, **(train or {})},
        }
        return nnode.train(config, out=tmp_path / str(next(count)))

    return fit


@pytest.fixture(autouse=True)
def trees(request, monkeypatch):
    """The trees take most of a tiny run's time, so only the tests that ask for them fit them."""
    if "with_trees" not in request.node.name:
        monkeypatch.setattr("nnode.tasks.forecast.results.boosted_trees", lambda *arguments: None)
