import pytest
from pydantic import ValidationError

from nnode.config.model import MLPSettings, NeuralODESettings, ResNetSettings

TASK = {"method": "rk4", "steps": 2, "rtol": 1e-3}


def test_the_users_settings_stand_over_the_tasks():
    settings = MLPSettings(width=5).with_defaults(width=9, depth=4, solver=TASK)
    assert (settings.width, settings.depth) == (5, 4)


@pytest.mark.parametrize(
    ("given", "defaults", "options"),
    [
        ({}, TASK, {"method": "rk4", "steps": 2}),
        ({}, {}, {"method": "tsit5"}),
        ({"rtol": 1e-6}, TASK, {"method": "tsit5", "rtol": 1e-6}),
        ({"steps": 8}, {"method": "dopri5", "rtol": 1e-3}, {"method": "rk4", "steps": 8}),
        ({"method": "dopri5"}, TASK, {"method": "dopri5", "rtol": 1e-3}),
    ],
)
def test_the_method_is_one_that_reads_what_the_user_set(given, defaults, options):
    settings = NeuralODESettings(solver=given).with_defaults(solver=defaults)
    assert settings.solve_options() == options
    assert NeuralODESettings.model_validate(settings.model_dump()).solve_options() == options


def test_a_resnet_takes_its_depth_in_steps_whatever_the_task_asks_of_a_solver():
    settings = ResNetSettings().with_defaults(depth=5, solver=TASK)
    assert settings.solve_options() == {"method": "euler", "steps": 5}


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        (MLPSettings, {"activation": "rleu"}, "Did you mean relu"),
        (MLPSettings, {"activation": ["relu", {"name": "elu", "slope": 1}]}, "no parameter"),
        (MLPSettings, {"activation": ["relu"], "depth": 4}, "lists 1 hidden layers, but this network has 3"),
        (MLPSettings, {"output_activation": ["relu"]}, "not an activation"),
        (NeuralODESettings, {"solver": {"method": "rk45"}}, "Did you mean rk4"),
        (ResNetSettings, {"solver": {"method": "tsit5"}}, "adaptive"),
        (ResNetSettings, {"solver": {"rtol": 0.1}}, "belongs to kind: neural_ode"),
        (ResNetSettings, {"variant": "highway", "solver": {"method": "rk4"}}, "its own step"),
        (ResNetSettings, {"variant": "highway", "time_dependent": True}, "does not read the time"),
        (ResNetSettings, {"gamma": 0.5}, "momentum and antisymmetric"),
        (ResNetSettings, {"variant": "momentum", "gamma": 1.0}, "between 0 and 1"),
    ],
)
def test_refusals(family, given, message):
    with pytest.raises(ValidationError, match=message):
        family.model_validate(given)
