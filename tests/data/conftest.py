import pytest

from nnode.config.data import Reading
from nnode.data import read_table


def contents(table):
    """The names, kinds and exact values of a table, however its file spelled them."""
    return table.frame().to_csv(), [table.kind(name) for name in table.names]


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a file, with the given settings."""

    def read(content, name="a.csv", original=True, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, Reading(**settings), original=original)

    return read
