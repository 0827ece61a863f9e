import io

import numpy as np
import pandas as pd

from nnode.data import Encoder, Scaler, read_table, write_csv
from nnode.data.encoding import NumberFeature

TRAIN = pd.DataFrame({"x": [1, 2, np.nan, 9], "kind": ["Red", "red", "blue", "blue"], "same": 5})


def test_new_rows_are_encoded_with_what_training_rows_taught():
    encoder = Encoder.fit(read_table(TRAIN), list(TRAIN))
    encoder = Encoder.model_validate_json(encoder.model_dump_json())
    assert encoder.outputs == ["x", "x is missing", "kind = blue", "kind = red"]
    new = read_table(pd.DataFrame({"Kind": ["RED", "unseen", None], "x": [np.nan, 4, 100]}))
    spread = np.std([1, 2, 9])
    expected = [[(2 - 4) / spread, 1, 0, 1], [0, 0, 0, 0], [96 / spread, 0, 0, 0]]
    np.testing.assert_allclose(encoder.transform(new), expected, atol=1e-5)


def test_scaling_holds_at_any_magnitude_and_leaves_constants_finite():
    values = np.array([[1e200, 1e-200, 0.1], [3e200, 3e-200, 0.1]])
    scaler = Scaler.fit(values)
    np.testing.assert_allclose(scaler.transform(values), [[-1, -1, 0], [1, 1, 0]], atol=1e-12)
    np.testing.assert_allclose(scaler.inverse(scaler.transform(values)), values)


def test_written_text_stays_text_in_a_spreadsheet():
    out = io.StringIO()
    write_csv(pd.DataFrame({"=name": ["=1+1", "@x", "-5", "-cmd", "a,b"], "x": -1.5}), out)
    assert out.getvalue() == "'=name,x\n'=1+1,-1.5\n'@x,-1.5\n-5,-1.5\n'-cmd,-1.5\n\"a,b\",-1.5\n"


def test_one_wild_value_does_not_widen_the_training_range():
    table = read_table(pd.DataFrame({"x": [*range(50), 1e6], "rare": [*[0] * 50, 7]}))
    assert [NumberFeature.fit(table, name).span for name in ("x", "rare")] == [(0, 49), (0, 7)]
