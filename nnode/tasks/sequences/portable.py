"""For `nnode export`: the layer that encodes a record's columns, and example records to check the file on."""

import torch
from torch import Tensor, nn

from nnode.data import Encoder
from nnode.tasks.sequences.records import without_imputation
from nnode.tasks.supervised.portable import Encoding, example_rows

EXAMPLE_RECORDS = 16


class RecordEncoding(nn.Module):
    """Encodes records [records, rows, 1 + features] in the user's units, whose first column is the time."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoding = Encoding(without_imputation(encoder), dtype)

    def forward(self, records: Tensor) -> Tensor:
        """Return [records, rows, 1 + channels]: the time as it is, then the encoded features."""
        encoded = self.encoding(records[..., 1:].flatten(0, 1)).unflatten(0, (-1, records.shape[1]))
        return torch.cat([records[..., :1], encoded], 2)


def example_records(encoder: Encoder, rows: int, duration: float, dtype: torch.dtype) -> Tensor:
    """Return random records [EXAMPLE_RECORDS, rows, 1 + features] from a fixed seed, in the user's units.

    Their times lie within `duration`. Every second one has half as many rows, and is padded with NaN.
    """
    generator = torch.Generator().manual_seed(0)
    pool = example_rows(encoder, dtype)
    first, last = pool[torch.randint(len(pool), (2, EXAMPLE_RECORDS, 1), generator=generator)]
    progress = torch.rand(EXAMPLE_RECORDS, rows, 1, dtype=dtype, generator=generator).sort(1).values
    is_label = torch.tensor([feature.kind == "category" for feature in encoder.features])
    records = torch.cat([duration * progress, torch.where(is_label, first, first.lerp(last, progress))], 2)
    records[1::2, (rows + 1) // 2 :] = torch.nan
    return records
