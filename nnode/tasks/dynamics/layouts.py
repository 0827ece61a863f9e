"""From `data.layout` and `data.pivot` to the plain table, with a column for each output and each dose."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from nnode.data import Parts, Table, nonmem
from nnode.data.pivot import measured_labels, pivot
from nnode.errors import ConfigError, DataError, not_one_of
from nnode.tasks.dynamics.settings import Data, Equations, Model, Pivot


class Dosing(BaseModel, frozen=True):
    """The compartments, counted from 1, that the training file of `layout: nonmem` gives doses to."""

    boluses: list[int] = []
    infusions: list[int] = []

    @classmethod
    def fit(cls, table: Table, data: Data, model: Model) -> Self:
        """Find them in `table`, and refuse one for which the equations have no state."""
        if not data.layout:
            return cls()
        events = nonmem.Events.read(table, data.drop)
        if isinstance(model, Equations):
            for row in np.flatnonzero((events.amount > 0) & (events.compartment > len(model.equations)))[:1]:
                raise DataError(
                    f"{table.where(row, nonmem.item(table, 'CMT'))}: CMT counts the states in the order of "
                    f"model.equations, which are {', '.join(model.equations)}."
                )
        dosing = cls(boluses=events.compartments(infused=False), infusions=events.compartments(infused=True))
        if dosing.infusions and data.interpolation not in (None, "hold"):
            message = "data.interpolation must be hold, since the file has infusions."
            raise ConfigError(message, "data.interpolation")
        return dosing

    def plain(self, data: Data, model: Model) -> tuple[Data, Model]:
        """Return settings for the plain table: a bolus is an impulse, and an infusion a held input."""
        if not data.layout:
            return data, model
        equations = dict(model.equations) if isinstance(model, Equations) else {}
        states = dict(enumerate(equations, 1))
        impulses = {states.get(number, str(number)): nonmem.bolus_column(number) for number in self.boluses}
        rates = {number: nonmem.infusion_column(number) for number in self.infusions}
        data = data.model_copy(update={"impulses": impulses, "inputs": [*data.inputs, *rates.values()]})
        if equations:
            for number, rate in rates.items():
                equations[states[number]] = f"({equations[states[number]]}) + `{rate}`"
            model = model.model_copy(update={"equations": equations})
        return data, model


def _pivot_of(table: Table, data: Data) -> Pivot | None:
    """Return the columns of labels and of values, if the table has both."""
    if data.pivot:
        return data.pivot if data.pivot.names in table and data.pivot.values in table else None
    names, values = (nonmem.item(table, name) for name in ("DVID", "DV"))
    return Pivot(names=names, values=values) if data.layout and names and values else None


def with_columns_named(table: Table, data: Data) -> Data:
    """Return `data` with the time, the group and the outputs that its layout or pivot implies for `table`."""
    if data.layout:
        group, time, values = (nonmem.required_item(table, name) for name in ("ID", "TIME", "DV"))
        data = data.model_copy(update={"group": group, "time": time})
        events = nonmem.Events.read(table, data.drop)
        table = events.observations()
    if data.pivot:
        table.only([data.pivot.names, data.pivot.values])
    if (columns := _pivot_of(table, data)) is not None:
        labels = measured_labels(table, columns.names, columns.values)
        if not labels:
            raise DataError(f"{table.source}, column {columns.values} has no observation.")
        if data.outputs == [columns.values] and len(labels) == 1:
            return data
        for name in data.outputs:
            if name not in labels:
                problem = not_one_of(name, f"a label in column {columns.names}", labels)
                raise ConfigError(f"data.outputs: {problem}", "data.outputs")
        return data.model_copy(update={"outputs": data.outputs or labels})
    if data.layout:
        if len(set(events.compartment[table.present(values)])) > 1:
            raise DataError(
                f"{table.source} has observations of several compartments. To make an output of each, set "
                f"data.pivot: {{names: {nonmem.item(table, 'CMT')}, values: {values}}}."
            )
        return data.model_copy(update={"outputs": data.outputs or [values]})
    return data


@dataclass(frozen=True)
class Reshaping:
    """Turns a table that is laid out as `data` says into a plain one, with the doses of `dosing`."""

    data: Data
    dosing: Dosing

    def __call__(self, table: Table) -> Table:
        """Return the plain table for all rows of a file. Its first rows are the file's."""
        return self._reshape(table)[0]

    def parts(self, parts: Parts) -> Parts:
        """Return the parts as plain tables. An added row joins the part of the row before it in time."""
        if not (self.data.layout or self.data.pivot):
            return parts
        # Parts of one file must go on sharing their columns, by which they are known to be of one file.
        files = {id(table.columns): table.whole() for table in vars(parts).values()}
        reshaped = {key: self._reshape(table) for key, table in files.items()}

        def part(table: Table) -> Table:
            plain, anchor = reshaped[id(table.columns)]
            added = np.isin(anchor, table.rows) & (np.arange(len(anchor)) >= len(table.lines))
            return replace(plain, rows=np.append(table.rows, np.flatnonzero(added)))

        return Parts(*map(part, vars(parts).values()))

    def _reshape(self, table: Table) -> tuple[Table, np.ndarray]:
        """Return the plain table, and for each of its rows the latest row of the file up to that time."""
        data, dosing = self.data, self.dosing
        events = nonmem.Events.read(table, data.drop) if data.layout else None
        table = events.observations() if events else table
        if (columns := _pivot_of(table, data)) is not None and data.outputs != [columns.values]:
            table = pivot(table, columns.names, columns.values, data.outputs)
        if events is None:
            return table, np.arange(len(table))
        return nonmem.expand_doses(
            table, events, dosing.boluses, dosing.infusions, [*data.inputs, *data.outputs]
        )
