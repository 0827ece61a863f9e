"""A recurrent network from a sequence to one output vector."""

from torch import Tensor, nn

from nnode.errors import ModelError, not_one_of

_CELLS = {"rnn": nn.RNN, "gru": nn.GRU}


class Recurrent(nn.Module):
    """Maps [batch, time, inputs] to [batch, outputs], by an affine map of the last hidden state.

    Args:
        inputs: the features at each time.
        width: the size of the hidden state.
        outputs: the features of the result.
        cell: `"gru"`, the default, or `"rnn"` for h ← tanh(Ah + Bu + b).
        depth: the number of stacked cells, 1 by default.
    """

    def __init__(self, inputs: int, width: int, outputs: int, cell: str = "gru", depth: int = 1) -> None:
        super().__init__()
        if cell not in _CELLS:
            raise ModelError(not_one_of(cell, "a recurrent cell", _CELLS))
        self.cell = _CELLS[cell](inputs, width, depth, batch_first=True)
        self.readout = nn.Linear(width, outputs)

    def forward(self, window: Tensor) -> Tensor:
        """Map `window` [batch, time, inputs] to [batch, outputs]."""
        _, hidden = self.cell(window)
        return self.readout(hidden[-1])
