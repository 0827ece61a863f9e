"""Tables: reading, splitting, encoding and writing. NumPy in and out; nothing here imports torch.

`reading.read_table` passes a file through these modules, in this order:

1. `delimited` (text), `workbook` or `frames` (formats that store types) opens it.
2. For text and sheets, `layout` finds the header and the footer, and `parsing` gives the rows to pandas.
3. `naming` names the columns.
4. `kinds` decides which hold numbers, dates or labels, and converts those that pandas left as text.
"""

from nnode.data.encoding import Encoder, Scaler
from nnode.data.reading import read_table
from nnode.data.splits import Parts, split
from nnode.data.table import Table
from nnode.data.writing import write_csv

__all__ = ["Encoder", "Parts", "Scaler", "Table", "read_table", "split", "write_csv"]
