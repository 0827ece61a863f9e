"""The `data` settings that regression and classification share."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nnode.config.data import DataSettings, Name, Names
from nnode.errors import ConfigError


class SupervisedData(DataSettings):
    target: Annotated[Names, Field(min_length=1)] | None = None
    """The column to predict, or a list of them."""
    features: Annotated[Names, Field(min_length=1)] | None = None
    """The columns to predict from. The default is every other one that is not an ID, `group` or `time`."""
    group: Name | None = None
    """A column such as patient or site. Each of its groups lies wholly in one part of the split."""
    time: Name | None = None
    """A column of dates or times. The latest rows are then held out, in place of random ones."""
    ranks: bool | None = None
    """Whether the network also gets each number's rank among the training rows. By default it does,
    except for a custom or augmented model, under `lbfgs` or `lm`, or with over 200 columns of numbers."""

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        roles = {"target": self.target or [], "features": self.features or [], "drop": self.drop}
        seen: dict[str, str] = {}
        for key, names in roles.items():
            for name in names:
                if name in seen and seen[name] != "drop":
                    where = (
                        f"twice in data.{key}"
                        if seen[name] == key
                        else f"in data.{seen[name]} and data.{key}"
                    )
                    raise ConfigError(f"Column {name} is named {where}. Keep one.", f"data.{key}")
                seen[name] = key
        return self
