import torch

from nnode.tasks.dynamics.schedule import Role, growing_horizons, schedule
from nnode.tasks.dynamics.state import FitState

EQUATIONS = {"penalty": None, "flexible": False, "penalised": False, "fully_observed": True}


def test_horizons_grow_about_threefold_from_the_first_to_the_last():
    assert growing_horizons(10, 270) == [10, 30, 90, 270]
    assert growing_horizons(10, 12) == [10, 12]
    assert growing_horizons(10, 7) == [7]


def test_equations_try_whole_records_then_each_attempt_grows_to_a_candidate():
    plans = schedule([10, 30], 2048, restarts=1, tries_held_inputs=True, **EQUATIONS)
    assert [(plan.role, plan.horizon, plan.attempt, plan.initialises) for plan in plans] == [
        (Role.CANDIDATE, 30, 0, True),
        (Role.INTERMEDIATE, 10, 0, True),
        (Role.CANDIDATE, 30, 0, False),
        (Role.INTERMEDIATE, 10, 1, True),
        (Role.CANDIDATE, 30, 1, False),
        (Role.HELD_INPUTS, 30, 0, False),
        (Role.FINAL, 2048, 0, False),
    ]


def test_the_state_reads_and_writes_the_names_of_format_1():
    tensors = ["track", "nodes", "recent", "follow", "move", "anchor", "held/outputs", "held/states"]
    stored = {name: torch.full((2, 3), place) for place, name in enumerate([*tensors, "best/track"])}
    stored |= {"horizon": torch.tensor(40), "best/horizon": torch.tensor(20), "best/weights": torch.ones(3)}
    stored |= {"best/chaotic": torch.tensor(True), "best/holds": torch.tensor(False)}
    numbers = ["firmness", "best/firmness", "best/noise", "best/penalty", "best/error"]
    stored |= {name: torch.tensor(0.1 + place, dtype=torch.float64) for place, name in enumerate(numbers)}
    state = FitState.from_tensors(stored)
    assert (state.attempt.horizon, state.attempt.chaotic, state.attempt.prior_scale) == (40, False, 0.1)
    assert (state.best.attempt.horizon, state.best.attempt.chaotic, state.best.error) == (20, True, 4.1)
    assert state.node_update.sensitivity is stored["follow"]
    torch.testing.assert_close(state.to_tensors(), stored, rtol=0, atol=0)
    assert FitState.from_tensors({}).to_tensors() == {}
