from pathlib import Path

import pytest

from nnode.cli import main

RUN = Path(__file__).parents[1] / "stored" / "format-1" / "density"


@pytest.mark.parametrize(
    ("level", "message"),
    [("0.9", "density model gives no prediction intervals"), ("90", "below 1"), ("nan", "below 1")],
)
def test_an_interval_that_cannot_be_given_is_refused(level, message, capsys):
    assert main(["predict", str(RUN), str(RUN / "rows.csv"), "--interval", level]) == 2
    assert message in capsys.readouterr().err
