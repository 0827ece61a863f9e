"""The kinds of model. Each is a `System`: a field, a start, jumps and a read-out."""
