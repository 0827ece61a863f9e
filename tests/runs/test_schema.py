import json
import re
import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import nnode
from nnode.config.document import parse
from nnode.config.loading import Draft

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(nnode.schema()))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_schema_takes_every_example(validator):
    for path in (ROOT / "configs").rglob("*.yaml"):
        validator.validate(Draft(path).data)
    for page in (ROOT / "docs").glob("*.md"):
        for block in re.findall(r"^```yaml\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
            validator.validate(parse(block, page.name).data)


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("dynamics_equations", {"model.parameters.alpha": 1}),
        ("forecast_mlp", {"data.calendar": False}),
        ("stopping_mlp", {"problem.payoff": 1}),
    ],
)
def test_the_schema_takes_short_forms(validator, name, override):
    validator.validate(Draft(ROOT / f"configs/{name}.yaml").with_overrides(override).data)


@pytest.mark.parametrize(
    ("override", "valid"),
    [
        ({"train.steps": 1e4, "data.target": ["a", "b"], "data.test": {"from": "2015-01-01"}}, True),
        ({"model": {"width": 8}, "train.loss": "mine:loss"}, True),
        ({"model.widht": 8}, False),
        ({"train.optimizer": "adan"}, False),
        ({"train.steps": 0}, False),
        ({"task": "regresion"}, False),
    ],
)
def test_the_schema_agrees_with_the_loader(validator, override, valid):
    draft = Draft(ROOT / "configs/regression_mlp.yaml").with_overrides(override)
    assert validator.is_valid(draft.data) == valid


def test_the_reference_is_current():
    page = runpy.run_path(ROOT / "scripts/write_reference.py")["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == page, "Run scripts/write_reference.py"


def test_a_default_that_is_shown_for_train_is_the_one_that_tasks_use():
    settings = nnode.schema()["$defs"]["Train"]["properties"]
    shown = {key: one["default"] for key, one in settings.items() if one.get("default") is not None}
    assert "schedule" in shown
    for path in (ROOT / "tests" / "stored").glob("*/*/config.yaml"):
        used = Draft(path).data["train"]
        assert {key: used[key] for key in shown} == shown, path.parent.name
