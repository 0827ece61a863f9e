import pytest

from nnode.config.data import Reading
from nnode.data import read_table


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a file, with the given settings."""

    def read(content, name="a.csv", original=True, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, Reading(**settings), original=original)

    return read
