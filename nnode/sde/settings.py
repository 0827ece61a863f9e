"""The names of torchsde's choices. Each member is equal to its string."""

from enum import StrEnum

METHODS = StrEnum(
    "METHODS",
    {
        "euler": "euler",
        "milstein": "milstein",
        "srk": "srk",
        "midpoint": "midpoint",
        "heun": "heun",
        "euler_heun": "euler_heun",
        "log_ode_midpoint": "log_ode",
        "reversible_heun": "reversible_heun",
        "adjoint_reversible_heun": "adjoint_reversible_heun",
    },
)
NOISE_TYPES = StrEnum("NOISE_TYPES", ["general", "diagonal", "scalar", "additive"])
SDE_TYPES = StrEnum("SDE_TYPES", ["ito", "stratonovich"])
LEVY_AREA_APPROXIMATIONS = StrEnum(
    "LEVY_AREA_APPROXIMATIONS",
    {"none": "none", "space_time": "space-time", "davie": "davie", "foster": "foster"},
)
