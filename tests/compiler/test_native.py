"""Compiled methods do what the same source does in Python, and their code is kept on disk."""

import ctypes
import itertools
import math

import numpy as np
import pytest

from nnode.compiler.native import library
from nnode.compiler.native.struct import Doubles, Struct, entry, interpreted, struct


def clipped(x, limit):
    return max(min(x, limit), -limit)


@struct
class Sample(Struct):
    TITLE = "a {} sample"
    SOURCES = ()

    values: Doubles
    count: int
    total: float

    @entry
    def mix(self, n: int, x: float) -> float:
        steps, self.total = 0, 0.0
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
            if steps >= 9:
                break
        for i in range(self.count - 1, -1, -1):
            if not 0 < self.values[i] <= 2 or math.isnan(x):
                continue
            self.total += clipped(x, self.values[i]) ** 2 / math.sqrt(1 + i)
        return self.total + (steps << 2 | n & 1) + (x > 0 and abs(x))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads as a new process would."""
    monkeypatch.setenv("NNODE_CACHE", str(tmp_path))

    def fresh():
        monkeypatch.setattr(library, "_loaded", {})
        return library.load(Sample)

    return fresh


def test_compiled_code_agrees_with_python(load):
    values, functions = np.array([1.5, -1, 0.25, 7, math.nan]), load()
    compiled, plain = Sample(values=values.ctypes.data, count=5), interpreted(Sample)()
    plain.values, plain.count = values, 5
    for n, x in itertools.product([1, 6, 27], [-3.0, 0.0, 0.5, math.nan]):
        assert functions.mix(ctypes.addressof(compiled), n, x) == pytest.approx(plain.mix(n, x), rel=1e-15)
        assert compiled.total == pytest.approx(plain.total, rel=1e-15)


def test_code_is_compiled_once_and_again_if_its_file_is_damaged(load, tmp_path, capsys):
    load(), load()
    assert capsys.readouterr().err.count("compiling") == 1
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    sample = Sample()
    assert load().mix(ctypes.addressof(sample), 1, 2.0) == 3
    assert "compiling" in capsys.readouterr().err
