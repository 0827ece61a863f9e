"""The back end: a graph becomes instructions, which a compiled interpreter runs on tiles of rows.

A *tile* holds one row in each lane of a vector: number d of lane l is at d·lanes + l. A batch of one or two
rows uses tiles of a single row, whose numbers lie side by side.

The interpreter is compiled once for each dtype, so a new function costs no compilation.
"""
