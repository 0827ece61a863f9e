import json
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nnode.config import document
from nnode.config.loading import Draft, parse_overrides
from nnode.errors import ConfigError, NnodeError
from nnode.runs import configs

ROOT = Path(__file__).parents[2]
HEAD = "task: regression\ndata: {file: builtin:projectiles, target: distance}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, *overrides):
        Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return configs.validate(Draft("c.yaml").with_overrides(parse_overrides(list(overrides))), False)

    return read


def test_scalars_are_read_as_people_mean_them():
    data = document.parse("{a: 1e-3, b: NO, c: 1:30, d: 2015-01-01, e: 010, f: 1_000, 2020: on}", "c").data
    assert data == {"a": 0.001, "b": "NO", "c": "1:30", "d": "2015-01-01", "e": 10, "f": 1000, "2020": "on"}


def test_dumping_and_parsing_changes_nothing():
    data = {
        "texts": ["1e-3", "NO", "null", "", "1_000", "a: b", "é\n", "0x1F", "<<"],
        "numbers": [1e-7, 1e22, 3],
    }
    assert document.parse(document.dump(data), "c").data == data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_saved_on_windows_is_the_same(load, encoding, newline):
    text = HEAD + "# Größe\ntrain:\n  steps: 1e4\n"
    assert load(text.replace("\n", newline).encode(encoding)).train.steps == 10_000


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "model:\n  kind: neural_ode\n  widht: 3",
            "c.yaml, line 5: model.widht is not a setting of neural_ode. Did you mean width?",
        ),
        ("train: {lr: fast}", "c.yaml, line 3: train.lr must be a number, not 'fast'."),
        ("train:\n  steps: 2.5", "c.yaml, line 4: train.steps must be a whole number, not 2.5."),
        ("train:\n  steps: true", "train.steps must be a whole number"),
        ("train: {optimizer: adan}", "Did you mean adam?"),
        ("train:\n  lr: 1\n  lr: 2", "c.yaml, line 5: train.lr is set twice, first on line 4. Keep one."),
        ("train: {steps: 1, epochs: 1}", "takes steps or epochs, not both"),
        ("lr: 0.1", "Did you mean train.lr?"),
        ("train.lr: 0.1", "nested sections"),
        ("train: {lr:0.1}", "space after the colon"),
        ("model: {kind: resnt}", "Did you mean resnet?"),
        ("model: {activation: max(x, 0)}", "Quote it."),
        ("train:\n\tlr: 1", "line 4: YAML does not allow a tab"),
        ("seed: !!python/object/apply:os.getcwd []", "is not allowed"),
        ("train: {loss: 'os:getcwd'}", "--allow-code"),
        ("train:\n\xa0\xa0lr: 1", "line 4: This line holds a no-break space"),
        ("seed:\xa01\ntrain: {}", "line 3: This line holds a no-break space"),
        ("seed: '1'", "Remove the quotes."),
        ("---\nseed: 1", "second YAML document"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, lines, message):
    with pytest.raises(ConfigError) as caught:
        load(f"{HEAD}{lines}\n")
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_overrides_are_yaml_and_replace_their_alternative(load):
    config = load(
        HEAD + "train: {epochs: 3}", "train.steps=1e3", "train.optimizer=[adam, lm]", "model.width=8"
    )
    assert (config.train.steps, config.train.epochs, config.train.optimizer) == (1000, None, ["adam", "lm"])
    assert (config.model.kind, config.model.width) == ("mlp", 8)
    with pytest.raises(ConfigError, match=r"^In an override: train.lr must be greater than 0"):
        load(HEAD + "train: {lr: 1}", "train.lr=-1")


def test_a_path_follows_its_config_and_an_overriding_path_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    for path in ("project/a.csv", "a.csv"):
        Path(path).touch()
    Path("project/c.yaml").write_text("task: regression\ndata: {file: a.csv, target: y}")
    draft = Draft("project/c.yaml").with_overrides({"data.test.file": "a.csv"})
    data = configs.validate(draft, False).data
    assert (data.file, data.test.file) == (tmp_path / "project/a.csv", tmp_path / "a.csv")
    with pytest.raises(ConfigError, match=r"Did you mean a\.csv"):
        configs.validate(draft.with_overrides({"data.file": "aa.csv"}), False)


def test_a_dict_may_hold_numpy_numbers_and_is_left_as_it_was():
    given = document.parse(HEAD, "c").data | {"seed": np.int64(3), "model": {"width": np.int32(4)}}
    config = configs.validate(Draft(given).with_overrides({"model.depth": 2}), False)
    assert (config.seed, config.model.width, given["model"]) == (3, 4, {"width": 4})


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(14))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25))


@pytest.mark.parametrize(
    "text",
    [BOMB, MERGES, "a: &a [*a]", "a: " + "[" * 50_000, "- " * 5000 + "x", "a: " + "x" * 2_000_000],
    ids=len,
)
def test_bombs_and_deep_nesting_are_refused(load, text):
    with pytest.raises(ConfigError, match=r"expands to more|nests deeper|larger than"):
        load(text)


LONG = "x" * 500_000
HUGE = {
    "values": "a: [" + "1," * 450_000 + "]",
    "values in nested lists": "a: " + ("[" + "1," * 90_000) * 5 + "]" * 5,
    "aliases of a long text": f"a: &a {LONG}\nb: [" + "*a," * 90_000 + "]",
    "a long key above many values": f"? {LONG}\n: [" + "1," * 90_000 + "]",
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_config_is_refused_in_a_second(load, name):
    start = time.process_time()
    with pytest.raises(ConfigError, match=r"line \d: The config expands to more than"):
        load(HUGE[name])
    assert time.process_time() - start < 1


def test_the_limit_counts_values_and_not_their_keys(monkeypatch):
    monkeypatch.setattr("nnode.config.limits.MAX_VALUES", 7)
    assert document.parse("{a: &a [1, 2], b: *a}", "c").data == {"a": [1, 2], "b": [1, 2]}
    with pytest.raises(ConfigError, match="more than 7 values"):
        document.parse("{a: &a [1, 2], b: *a, c: 3}", "c")


PIECES = [
    *"[]{}:,-&*!|>'\"#%@`?\t\n\\\0é",
    ": ",
    "<<: ",
    "&a ",
    "*a",
    "1e999",
    ".nan",
    "~",
    "\n  ",
    "\\U99999999",
]
VALUES = [
    None,
    True,
    -1,
    0,
    2.5,
    1e308,
    10**30,
    "",
    "x",
    "a:b",
    "~x/y",
    [],
    [[]],
    [None],
    {},
    {"kind": []},
    {"a": {}},
]


def mutated_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text))
        text = text[:start] + rng.choice(PIECES) + text[start + rng.choice([0, 0, 1, 5]) :]
    return text


def overridden(draft, override):
    return configs.validate(draft.with_overrides(parse_overrides([override])), False)


def test_fuzzed_configs_give_a_config_or_one_clear_error(load):
    rng, outcomes = random.Random(0), set()
    for path in sorted((ROOT / "configs").rglob("*.yaml")):
        draft = Draft(path)
        text, keys = document.dump(draft.data), [key for key in draft.lines if key]
        keys += [f"train.{key}" for key in ("optimizer", "loss", "callbacks")] + [
            "sweep.space.seed",
            "data.test",
        ]
        for _ in range(25):
            override = f"{rng.choice(keys)}={json.dumps(rng.choice(VALUES))}"
            for attempt in (partial(load, mutated_text(rng, text)), partial(overridden, draft, override)):
                try:
                    outcomes.add(bool(attempt()))
                except NnodeError as error:
                    outcomes.add(not str(error))
    assert outcomes == {True, False}


def test_help_and_a_config_error_import_nothing_heavy(tmp_path):
    paths = [str(path) for path in (ROOT / "configs").rglob("*.yaml")]
    program = f"""
import sys
from nnode.cli import main
assert not {{"pydantic", "yaml", "numpy"}} & sys.modules.keys()
assert {{main(["train", path, "train.lrr=1"]) for path in {paths}}} == {{2}}
assert not {{"torch", "pandas", "llvmlite", "scipy"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
