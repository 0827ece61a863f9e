from tests.ode.conftest import executor, in_float64, solve  # noqa: F401
