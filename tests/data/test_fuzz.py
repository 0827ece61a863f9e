"""Whatever the bytes, the reader gives a table or a DataError."""

import io
import random

import numpy as np
import pandas as pd
import pytest

from nnode.data import Encoder
from nnode.errors import DataError
from tests.data.conftest import contents

SEEDS = [
    "a,b,c\n1,2.5,x\n3,4.5,y\n5,,z\n",
    'Title\n\nDate;Time;"v; w";\n25/03/2004;18.00.00;2,6;\n26/03/2004;19.00.00;-200;\n;;;\nTotal;;3;\n',
    '% t u\n 1e-3  2 "a b"\n 2e-3  ? "c"\n',
    "t\tx\n2024-01-02T10:00:00+01:00\t12 kg\n2024-01-03 11:00\t1,234.5 kg\n",
]
PIECES = [
    *",;\t |\"'#%.-:/\n\r\0\x1f\x1a\ufeffeé0959",
    "NA",
    "inf",
    "1e999",
    "9" * 30,
    "sep=",
    "\n\n",
    "²",
    "٣",
]
FRAME = pd.DataFrame({"x": np.arange(9.0), "s": list("abcabcabc")})


def mutated(rng, content, pieces):
    for _ in range(rng.randint(1, 6)):
        at = rng.randrange(len(content) + 1)
        content = (
            content[:at] + rng.choice(pieces) * rng.randrange(3) + content[at + rng.choice([0, 0, 1, 9]) :]
        )
    return content


def is_read(read, content, name):
    """Only the first reading may refuse a file. A table that it returns must be usable, and repeatable."""
    try:
        table = read(content, name)
    except DataError as error:
        # The reader wraps what a library raises on a damaged binary file. For text, that would hide a bug.
        assert name != "a.csv" or error.__cause__ is None
        return False
    assert {len(column.values) for column in table.columns.values()} == {len(table)}
    assert contents(read(content, name, **table.reading)) == contents(table)
    assert len(table.frame()) == len(table)
    for name, column in table.columns.items():
        if column.kind != "text" and (table.present(name) & ~np.isfinite(column.values)).any():
            with pytest.raises(DataError, match=r"(line|row) \d+, column"):
                Encoder.fit(table, [name])
        else:
            assert np.isfinite(Encoder.fit(table, [name]).transform(table)).all()
    return True


def test_mangled_text(read):
    rng, tables = random.Random(0), 0
    for _ in range(200):
        content = mutated(rng, rng.choice(SEEDS), PIECES).encode(rng.choice(["utf-8"] * 4 + ["utf-16"]))
        try:
            tables += is_read(read, content, "a.csv")
        except Exception as error:
            raise AssertionError(content) from error
    assert 80 < tables < 180


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.xlsx", FRAME.to_excel),
        ("a.parquet", FRAME.to_parquet),
        ("a.npy", lambda file: np.save(file, np.ones((5, 2)))),
        ("a.npz", lambda file: np.savez(file, x=np.ones((5, 2)))),
        ("a.gz", lambda file: FRAME.to_csv(file, compression="gzip")),
    ],
)
def test_mangled_binary_files(read, name, write):
    rng, file = random.Random(0), io.BytesIO()
    write(file)
    assert is_read(read, file.getvalue(), name)
    for _ in range(25):
        is_read(read, mutated(rng, file.getvalue(), [bytes([k]) for k in range(256)]), name)
