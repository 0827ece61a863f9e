"""The encoding of a table's columns as a module, so that an exported model takes the user's units."""

import torch
from torch import Tensor, nn

from nnode.data import Encoder
from nnode.data.encoding import CategoryFeature, NumberFeature
from nnode.nn.standardize import Standardize
from nnode.tasks.supervised.inputs import EXAMPLE_ROWS


class Encoding(nn.Module):
    """`Encoder.transform` on a tensor with a column for each feature.

    A category is its position in the feature's list, a date is seconds since 1970, and NaN is an empty cell.
    """

    source: Tensor
    is_category: Tensor
    is_flag: Tensor
    median: Tensor

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        # For each encoded input: its source column, `is_category`, `is_flag` (it marks empty cells), the
        # mean, the scale, and the value for an empty cell. The mean of category k is k, so its standardised
        # value is 0 exactly where the cell holds that category.
        outputs: list[tuple[int, bool, bool, float, float, float]] = []
        for source, feature in enumerate(encoder.features):
            if isinstance(feature, CategoryFeature):
                outputs += [(source, True, False, k, 1, -1) for k in range(len(feature.categories))]
                continue
            if feature.scale > 0:
                outputs.append((source, False, False, feature.mean, feature.scale, feature.median))
            if feature.flagged:
                outputs.append((source, False, True, 0, 1, 0))
        sources, is_category, is_flag, mean, scale, median = zip(*outputs, strict=True)
        self.standardize = Standardize(mean, scale).to(dtype)
        self.register_buffer("median", torch.tensor(median, dtype=dtype))
        for name, values in (("source", sources), ("is_category", is_category), ("is_flag", is_flag)):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, x: Tensor) -> Tensor:
        cells = x.index_select(1, self.source)
        empty = cells.isnan()
        numbers = self.standardize(torch.where(empty, self.median, cells))
        encoded = torch.where(self.is_category, (numbers == 0).to(x.dtype), numbers)
        return torch.where(self.is_flag, empty.to(x.dtype), encoded)


def input_description(feature: NumberFeature | CategoryFeature) -> str:
    """Return a feature's name, and how an exported model takes its values."""
    if isinstance(feature, CategoryFeature):
        return f"{feature.name} ({', '.join(f'{k} = {label}' for k, label in enumerate(feature.categories))})"
    return f"{feature.name} (seconds since 1970)" if feature.kind == "date" else feature.name


def example_rows(encoder: Encoder, dtype: torch.dtype) -> Tensor:
    """Return `[EXAMPLE_ROWS, features]` plausible inputs of `Encoding`, always the same."""
    generator = torch.Generator().manual_seed(0)
    columns = [
        torch.arange(EXAMPLE_ROWS, dtype=dtype) % len(feature.categories)
        if isinstance(feature, CategoryFeature)
        else feature.mean + feature.scale * torch.randn(EXAMPLE_ROWS, dtype=dtype, generator=generator)
        for feature in encoder.features
    ]
    return torch.stack(columns, dim=1)
