"""Tables: reading, splitting, encoding and writing. NumPy in and out; nothing here imports torch."""

from nnode.data.encoding import Encoder, Scaler
from nnode.data.reading import read_table
from nnode.data.splits import Parts, split
from nnode.data.table import Table
from nnode.data.writing import write_csv

__all__ = ["Encoder", "Parts", "Scaler", "Table", "read_table", "split", "write_csv"]
