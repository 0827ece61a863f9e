"""The formulas of an equations model, parsed and checked against the names that they may use."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from nnode.data.table import normalized
from nnode.errors import ConfigError, FormulaError, not_one_of
from nnode.formula import Formula, Function, elementwise, parse
from nnode.formula.program import Call, Name
from nnode.tasks.dynamics.records import ColumnEncoding
from nnode.tasks.dynamics.settings import Data, Equations

_STANDARD = elementwise(torch)


def _root(x: Any) -> Any:
    """The square root with derivative 0 at 0, where an empty tank would otherwise make every gradient NaN."""
    if isinstance(x, float):
        return _STANDARD["sqrt"].apply(x)
    empty = x == 0.0
    return torch.where(empty, 0.0 * x, torch.where(empty, x + 1.0, x).sqrt())


FUNCTIONS = _STANDARD | {"sqrt": Function(_root)}
DISCONTINUOUS = frozenset("< <= > >= == != step sign floor ceil".split())


def has_jumps(model: Equations) -> bool:
    """Return whether a rate can jump at a time that depends on what is fitted, as `step(t - lag)` does."""
    fitted = {*model.equations, *model.parameters, *model.networks}
    return any(
        section in ("define", "equations") and call.name in DISCONTINUOUS and depends
        for section, _, call, depends in _calls(model, fitted)
    )


def _calls(model: Equations, names: Iterable[str]) -> Iterator[tuple[str, str, Call, bool]]:
    """Yield each call of a function or operator, after its formula's section and name.

    The last item says whether an argument depends on any of `names`, perhaps by way of `model.define`.
    """
    sources = set(names)
    for section, name, text in model.formulas():
        stack: list[bool] = []
        for item in list[Any](parse(text).program):
            arguments = [stack.pop() for _ in range(getattr(item, "arguments", 0))]
            if arguments:
                yield section, name, item, any(arguments)
            stack.append(any(arguments) or getattr(item, "name", None) in sources)
        if section == "define" and stack[0]:
            sources.add(name)


class Formulas:
    """Parses the formulas of `model`, and raises a `ConfigError` that names the key of any mistake.

    Attributes:
        rates: The formula of each state's rate.
        outputs: The formula of each output.
        starts: The `initial` formula of each state, or 0.
        diffusions: The `diffusion` formula of each state, or 0.
        initialised: The states that have an `initial` formula.
        define: The named formulas.
        arities: The number of arguments of each network.
        time_dependent: Whether any formula reads the time.
        measured: For each state that is an output, that output's position.
    """

    def __init__(self, model: Equations, data: Data, encoding: ColumnEncoding) -> None:
        states, columns = list(model.equations), [*data.inputs, *encoding.covariates]
        taken = _check_distinct(model, columns)
        clocks = [name for name in dict.fromkeys(["t", data.time]) if name and name not in taken]
        self.places = {name: place for place, name in enumerate([*states, *columns])}
        """Where each name stands among the states and the features."""
        self.places |= dict.fromkeys(clocks, len(self.places))
        _check_keys(model, data)

        parsed = {(section, name): parse(text) for section, name, text in model.formulas()}
        self.define = {name: parsed["define", name] for name in model.define}
        self.rates = [parsed["equations", name] for name in states]
        self.outputs = [parsed.get(("observe", name)) or _named(name) for name in data.outputs]
        self.starts = [parsed.get(("initial", name)) or parse(0) for name in states]
        self.diffusions = [parsed.get(("diffusion", name)) or parse(0) for name in states]
        self.initialised = [name for name in states if ("initial", name) in parsed]

        self._accept_other_spellings(parsed.values(), encoding)

        calls = [call for formula in parsed.values() for call in formula.calls]
        self.arities = {
            name: next((max(call.arguments, 1) for call in calls if call.name == name), 0)
            for name in model.networks
        }
        # The check reads only a function's number of arguments, so any callable can stand for a network.
        functions = FUNCTIONS | {name: Function(torch.cat, count) for name, count in self.arities.items()}
        names = [*self.places, *model.parameters, *model.constants]
        for (section, name), formula in parsed.items():
            key = f"model.{section}.{name}"
            try:
                formula.check(names, functions)
            except FormulaError as error:
                raise ConfigError(f"{key}: {error}", key) from None
            names += [name] if section == "define" else []

        read = self.needed_by([*self.rates, *self.outputs, *self.starts, *self.diffusions])[1]
        self.time_dependent = not read.isdisjoint(clocks)
        for name in model.networks.keys() - read:
            key = f"model.networks.{name}"
            raise ConfigError(f"{key} is in no formula. Call it, as in {name}(x), or remove it.", key)
        self._check_starts(states)
        self._check_network_arguments(model)
        self.measured = {
            states.index(name): output
            for output, (formula, column) in enumerate(zip(self.outputs, data.outputs, strict=True))
            if (name := formula.names[0] if len(formula.program) == 1 and formula.names else column) in states
        }
        """By a state's index, that of the output from which its values are first guessed: one whose formula
        is the state alone, or else one that has the state's name."""

    def _accept_other_spellings(self, formulas: Iterable[Formula], encoding: ColumnEncoding) -> None:
        """Let the formulas write a covariate's `column=label` in any one letter case.

        A second spelling stays unknown, since its author must think that it marks other records.
        """
        used = dict.fromkeys(name for formula in formulas for name in formula.names)
        unused = {normalized(name): name for name in encoding.covariates if "=" in name and name not in used}
        for name in used:
            if name not in self.places and (label := unused.pop(normalized(name), None)):
                self.places[name] = self.places[label]

    def needed_by(self, formulas: Iterable[Formula]) -> tuple[list[tuple[str, Formula]], set[str]]:
        """Return the definitions that `formulas` need, in order, and every name and function used."""
        read = {name for formula in formulas for name in _names_in(formula)}
        for name, formula in reversed(self.define.items()):
            if name in read:
                read.update(_names_in(formula))
        return [(name, formula) for name, formula in self.define.items() if name in read], read

    def _check_starts(self, states: list[str]) -> None:
        """Refuse an initial formula that reads a state which has an initial formula itself."""
        for name, formula in zip(states, self.starts, strict=True):
            for other in self.needed_by([formula])[1].intersection(states):
                if other in self.initialised:
                    key = f"model.initial.{name}"
                    raise ConfigError(
                        f"{key} uses the state {other}, which has an initial formula itself. "
                        "Write that formula in its place.",
                        key,
                    )

    def _check_network_arguments(self, model: Equations) -> None:
        """Refuse a network whose arguments are the same in every row."""
        for section, name, call, varies in _calls(model, self.places):
            if call.name in model.networks and not varies:
                key = f"model.{section}.{name}"
                message = f"{key}: {call.name} needs a state, an input or the time among its arguments."
                raise ConfigError(message, key)


def _named(name: str) -> Formula:
    """Return the formula that consists of this one name."""
    return Formula(name, (Name(name, 0),))


def _names_in(formula: Formula) -> list[str]:
    return [*formula.names, *(call.name for call in formula.calls)]


def _check_distinct(model: Equations, columns: list[str]) -> Collection[str]:
    """Refuse a name with two meanings, and return all names."""
    owners = dict.fromkeys(columns, "a column of the data")
    for section in ("equations", "parameters", "constants", "define", "networks"):
        for name in getattr(model, section):
            key = f"model.{section}.{name}"
            if name in owners:
                raise ConfigError(f"{key}: {name} is already {owners[name]}. Give it another name.", key)
            owners[name] = "a state" if section == "equations" else f"in model.{section}"
    return owners


def _check_keys(model: Equations, data: Data) -> None:
    """Refuse a key that names no state or output, and an unexplained output."""
    for place, names, known, what in (
        ("model.initial", model.initial, model.equations, "a state"),
        ("data.impulses", data.impulses, model.equations, "a state"),
        ("model.diffusion", model.diffusion, model.equations, "a state"),
        ("model.noise", model.noise, data.outputs, "one of data.outputs"),
        ("model.observe", model.observe, data.outputs, "one of data.outputs"),
    ):
        for name in names:
            if name not in known:
                raise ConfigError(f"{place}: {not_one_of(name, what, known)}", f"{place}.{name}")
    for name in data.outputs:
        if model.noise.get(name) == "none" and not model.diffusion:
            key = f"model.noise.{name}"
            raise ConfigError(f"{key} can be none only with model.diffusion, or no error is possible.", key)
        if name not in model.equations and name not in model.observe:
            raise ConfigError(
                f"The output {name} is not a state, so model.observe needs a formula for it. "
                f"The states are {', '.join(model.equations)}.",
                "model.equations",
            )
