"""The part of `nnode init` that gives the columns of experiments in time their roles in `task: dynamics`."""

import re
from typing import Any

import numpy as np

from nnode.data import Table, nonmem
from nnode.data.pivot import measured_labels
from nnode.data.splits import duplicate_codes
from nnode.data.survey import Remark, is_covariate, is_dose
from nnode.data.table import normalized

_TIME = re.compile(r"t|time\b.*|times|days?|hours?|minutes?|seconds?|weeks?")
_LABELS = re.compile(
    r"observable ?(id)?|variable|analyte|species|quantity|measure|signal|channel|sensor|metric|output|name"
)
_VALUES = re.compile(r"measurements?|values?|readings?|results?|dv")
_GROUP = re.compile(r"id|subject|patient|experiment|run|batch|record|trial|simulationconditionid|condition")
MAX_OUTPUTS = 20
DOSE_TOLERANCE = 0.01
"""An amount repeats an infusion if it is the rate times the time to the next row, to within this part."""

Roles = tuple[dict[str, Any], list[Remark]]
"""The `data` settings that name columns, and what the user should know about them."""


def recognise_layout(table: Table, target: str | None) -> Roles | None:
    """Return the roles for a table in NONMEM's layout or a long table. For any other, return None."""
    if nonmem.is_nonmem(table):
        return _nonmem_roles(table) if target in (None, nonmem.item(table, "DV")) else None
    time, names, values, group = (_named(table, pattern) for pattern in (_TIME, _LABELS, _VALUES, _GROUP))
    if not (time and names and values and target in (None, values)):
        return None
    if (table.kind(time), table.kind(names), table.kind(values)) != ("number", "text", "number"):
        return None
    outputs = table.codes(names, missing=True)[1]
    if not 1 < len(outputs) <= min(MAX_OUTPUTS, len(table) / 3):
        return None
    group = group if group and len(table.codes(group, missing=True)[1]) > 1 else None
    roles = {"pivot": {"names": names, "values": values}, "time": time, "group": group, "outputs": outputs}
    return roles, [Remark(f"This is a long table, so each label in column {names} becomes an output.")]


def _named(table: Table, pattern: re.Pattern[str]) -> str | None:
    return next((name for name in table.names if pattern.fullmatch(normalized(name))), None)


def _nonmem_roles(table: Table) -> Roles:
    observations = nonmem.Events.read(table).observations()
    group, values = (nonmem.required_item(table, name) for name in ("ID", "DV"))
    names = nonmem.item(table, "DVID")
    roles: dict[str, Any] = {"layout": "nonmem"}
    if not names and (compartment := nonmem.item(table, "CMT")):
        sampled = observations.take(observations.present(values)).codes(compartment, missing=True)[1]
        if len(sampled) > 1:
            names, roles["pivot"] = compartment, {"names": compartment, "values": values}
    roles["outputs"] = measured_labels(observations, names, values) if names else [values]
    items = [nonmem.item(table, name) for name in (*nonmem.ITEMS, *nonmem.UNSUPPORTED)]
    others = [name for name in table.names if name not in items]
    roles["covariates"] = [name for name in others if _describes_records(table, name, group)]
    remarks = [Remark("The file has NONMEM's layout. For a compartment model, set model.kind: equations.")]
    return roles, remarks + _unused([name for name in others if name not in roles["covariates"]])


def _describes_records(table: Table, name: str, group: str) -> bool:
    """Return whether a column has one value in every record, differs between them, and is no second ID."""
    known = table.take(table.present(name))
    records = len(table.codes(group)[1])
    return (
        table.kind(name) != "date"
        and len(known.codes(group)[1]) == records == duplicate_codes(known, [name, group]).max(initial=-1) + 1
        and len(known.codes(name)[1]) > 1
        and not _renames(table, name, group)
    )


def _renames(table: Table, name: str, group: str) -> bool:
    """Return whether a column only gives the records other labels, or numbers them."""
    labels = table.codes(name, missing=True)[1]
    if not len(labels) == len(table.codes(group)[1]) == duplicate_codes(table, [name, group]).max() + 1:
        return False
    values = np.unique(table.column(name).values)
    copies = np.array_equal(table.column(name).values, table.column(group).values)
    counts_up = len(values) > 2 and values[0] <= 1 and (np.diff(values) == 1).all()
    return bool(table.kind(name) == "text" or copies or counts_up)


def guess_timeline(table: Table, target: str | None) -> tuple[str | None, str | None]:
    """Return the time and the group by their names alone, for a table whose order does not show them."""
    time, group = (_named(table, pattern) for pattern in (_TIME, _GROUP))
    time = time if time and time != target and table.kind(time) != "text" else None
    repeats = group and group != target and len(table.codes(group, missing=True)[1]) <= len(table) / 2
    return time, group if repeats else None


def plain_roles(
    table: Table, usable: list[str], target: str | None, time: str | None, group: str | None
) -> Roles:
    """Divide the `usable` columns into the inputs, covariates, impulses and outputs."""
    numbers = [name for name in usable if table.kind(name) == "number"]
    copies = [name for name in numbers if group and name != target and _renames(table, name, group)]
    remarks = [Remark(f"{name} is left out: it names the records, as {group} does.", name) for name in copies]
    others = [name for name in numbers if name not in (target, *copies)]
    doses = [name for name in others if is_dose(table, name)][:1]
    covariates = [name for name in others if group and name not in doses and is_covariate(table, name, group)]
    rest = [name for name in others if name not in (*doses, *covariates)]
    rates = [name for name in rest if doses and time and _is_rate_of(table, name, doses[0], time, group)][:1]
    if rates:
        sentence = f"{doses[0]} is left out: it repeats the dose that {rates[0]} gives between rows."
        remarks.append(Remark(sentence, doses.pop()))
        rest.remove(rates[0])
    if not (target or rest):  # no column is left to be the output, so the guesses were wrong
        rest, rates, doses, covariates, remarks = numbers, [], [], [], []
    labels = [name for name in usable if table.kind(name) == "text" and name != target]
    covariates += [name for name in labels if group and _describes_records(table, name, group)]
    # One record is usually a free motion, with every column measured. Several are usually experiments.
    outputs = [target] if target else rest[-1:] if group else rest
    roles: dict[str, Any] = {
        "time": time,
        "dt": None if time else 1,
        "group": group,
        "inputs": rates + [name for name in rest if name not in outputs and table.present(name).mean() > 0.9],
        "interpolation": "hold" if rates else None,
        "covariates": covariates,
        "impulses": dict(zip(outputs, doses, strict=False)),
        "outputs": outputs,
    }
    explained = [*outputs, *roles["inputs"], *covariates, *doses, *(remark.column for remark in remarks)]
    if not time:
        remarks.append(Remark("No column holds the time. Set data.dt to the time between rows."))
    return roles, remarks + _unused([name for name in usable if name not in explained])


def _is_rate_of(table: Table, rate: str, amount: str, time: str, group: str | None) -> bool:
    """Return whether most doses in the column `amount` are `rate` times the time to the record's next row."""
    record = table.codes(group)[0] if group else np.zeros(len(table))
    order = np.lexsort((table.column(time).values, record))
    rates, amounts, times = (table.column(name).values[order] for name in (rate, amount, time))
    dosed = (amounts[:-1] > 0) & (np.diff(record[order]) == 0)
    agrees = np.isclose(rates[:-1] * np.diff(times), amounts[:-1], rtol=DOSE_TOLERANCE, atol=0)
    return bool(2 * (agrees & dosed).sum() > dosed.sum())


def _unused(names: list[str]) -> list[Remark]:
    """Return a remark on how to use each of these columns."""
    keys = "data.inputs, data.covariates, data.impulses or data.outputs"
    return [Remark(f"Column {name} is not used. To use it, add it to {keys}.") for name in names]
