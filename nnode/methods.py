"""The Butcher tableaus of the Runge-Kutta methods. A new explicit method is one entry of `METHODS`."""

from dataclasses import dataclass
from functools import cached_property
from math import fsum, isclose

Row = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Tableau:
    """A Runge-Kutta method whose first stage is explicit.

    Stage k[0] is the field at y, so `a` has no row for it. A later stage k[s] is the field at
    y + h·(Σ a[s-1][q]·k[q] + diagonal·k[s]), and a step ends at y + h·Σ b[q]·k[q].
    """

    order: int
    a: tuple[Row, ...]
    b: Row
    error: Row | None = None
    """The weights less those of an embedded method. None for a fixed-step method."""
    dense: tuple[Row, ...] | None = None
    """For each stage, its weight at the fraction x of a step, as coefficients of x, x², ...

    Without it, an adaptive method ends a step at every output time.
    """
    diagonal: float = 0.0
    """Nonzero for a singly diagonally implicit method."""

    def __post_init__(self) -> None:
        sums = [sum(self.b) - 1, sum(self.error or ())]
        sums += [sum(row) - weight for row, weight in zip(self.dense or (), self.b, strict=False)]
        if not all(isclose(total, 0, abs_tol=1e-11) for total in sums):
            raise ValueError("The tableau's weights are inconsistent.")

    @cached_property
    def c(self) -> Row:
        """The fraction of the step at which each stage is taken."""
        sums = (fsum(row) + self.diagonal for row in self.a)
        return (0.0, *(1.0 if isclose(total, 1, abs_tol=1e-13) else total for total in sums))

    @cached_property
    def reuses_last_stage(self) -> bool:
        """Whether the last stage is explicit and at the step's result: "first same as last" (FSAL)."""
        return bool(self.a) and (*self.a[-1], 0.0) == self.b

    @property
    def adaptive(self) -> bool:
        return self.error is not None


def _minus(b: Row, embedded: Row) -> Row:
    """Return the weights of the error estimate: those of a method less those of its embedded one."""
    return tuple(x - y for x, y in zip(b, embedded, strict=True))


def hermite(b: Row, bulge: Row | None = None) -> tuple[Row, ...]:
    """Return `Tableau.dense` for cubic Hermite interpolation between the two ends of a step.

    Args:
        b: The weights of a method whose first and last stages are the derivatives at those ends.
        bulge: For each stage, a multiple of x²(1 − x)² to add to its weight; by default 0. That quartic term
            changes neither the values nor the derivatives at the ends, and can raise the order to 4.
    """
    rows = []
    for q, (weight, extra) in enumerate(zip(b, bulge or [0.0] * len(b), strict=True)):
        first, last = float(q == 0), float(q == len(b) - 1)
        square, cube = 3 * weight - 2 * first - last, first + last - 2 * weight
        rows.append((first, square + extra, cube - 2 * extra, extra))
    return tuple(rows)


def _pair(order: int, a: tuple[Row, ...], embedded: Row, bulge: Row | None = None) -> Tableau:
    """Return an embedded FSAL pair, whose weights are the last row of `a`. `bulge` is as in `hermite`."""
    b = (*a[-1], 0.0)
    return Tableau(order, a, b, _minus(b, embedded), hermite(b, bulge))


def _esdirk5() -> Tableau:
    """ESDIRK5(4)7L[2]SA₂, by Kennedy and Carpenter (2019): L-stable, stiffly accurate, of stage order 2."""
    diagonal = 23 / 125
    fractions = (
        46 / 125,
        7121331996143 / 11335814405378,
        49 / 353,
        3706679970760 / 5295570149437,
        347 / 382,
        1,
    )
    # The first stage's weights are left out: they follow from the sum of each row.
    later_weights = (
        (),
        (791020047304 / 3561426431547,),
        (-158159076358 / 11257294102345, -85517644447 / 5003708988389),
        (-1653327111580 / 4048416487981, 1514767744496 / 9099671765375, 14283835447591 / 12247432691556),
        (
            -4540011970825 / 8418487046959,
            -1790937573418 / 7393406387169,
            10819093665085 / 7266595846747,
            4109463131231 / 7386972500302,
        ),
        (
            -188593204321 / 4778616380481,
            2809310203510 / 10304234040467,
            1021729336898 / 2364210264653,
            870612361811 / 2470410392208,
            -1307970675534 / 8059683598661,
        ),
    )
    embedded = (
        -582099335757 / 7214068459310,
        615023338567 / 3362626566945,
        3192122436311 / 6174152374399,
        6156034052041 / 14430468657929,
        -1011318518279 / 9693750372484,
        1914490192573 / 13754262428401,
    )
    rows = tuple((c - diagonal - fsum(row), *row) for c, row in zip(fractions, later_weights, strict=True))
    b = (*rows[-1], diagonal)
    return Tableau(5, rows, b, _minus(b, (1 - fsum(embedded), *embedded)), diagonal=diagonal)


METHODS: dict[str, Tableau] = {
    "euler": Tableau(1, (), (1.0,)),
    "midpoint": Tableau(2, ((1 / 2,),), (0.0, 1.0)),
    "heun2": Tableau(2, ((1.0,),), (1 / 2, 1 / 2)),
    "heun3": Tableau(3, ((1 / 3,), (0.0, 2 / 3)), (1 / 4, 0.0, 3 / 4)),
    # Kutta's 3/8 rule, which is what the name means in torchdiffeq.
    "rk4": Tableau(4, ((1 / 3,), (-1 / 3, 1.0), (1.0, -1.0, 1.0)), (1 / 8, 3 / 8, 3 / 8, 1 / 8)),
    "adaptive_heun": _pair(2, ((1.0,), (1 / 2, 1 / 2)), (1.0, 0.0, 0.0)),
    "fehlberg2": _pair(
        2, ((1 / 2,), (1 / 256, 255 / 256), (1 / 512, 255 / 256, 1 / 512)), (1 / 256, 255 / 256, 0.0, 0.0)
    ),
    "bosh3": _pair(3, ((1 / 2,), (0.0, 3 / 4), (2 / 9, 1 / 3, 4 / 9)), (7 / 24, 1 / 4, 1 / 3, 1 / 8)),
    # Dormand and Prince (1980), with Shampine's embedded weights and continuous extension (1986).
    "dopri5": _pair(
        5,
        (
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
            (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
        ),
        (1951 / 21600, 0.0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60),
        (
            -12715105075 / 11282082432,
            0.0,
            87487479700 / 32700410799,
            -10690763975 / 1880347072,
            701980252875 / 199316789632,
            -1453857185 / 822651844,
            69997945 / 29380423,
        ),
    ),
    # Tsitouras (2011).
    "tsit5": _pair(
        5,
        (
            (0.161,),
            (-0.008480655492356989, 0.335480655492357),
            (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
            (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
            (
                5.86145544294642,
                -12.92096931784711,
                8.159367898576159,
                -0.071584973281401,
                -0.028269050394068383,
            ),
            (
                0.09646076681806523,
                0.01,
                0.4798896504144996,
                1.379008574103742,
                -3.290069515436081,
                2.324710524099774,
            ),
        ),
        (
            0.09468075576583945,
            0.009183565540343254,
            0.4877705284247616,
            1.234297566930479,
            -2.7077123499835256,
            1.866628418170587,
            1 / 66,
        ),
        (
            -1.0530884977290216,
            0.1017,
            2.490627285651253,
            -16.548102889244902,
            47.37952196281928,
            -34.87065786149661,
            2.5,
        ),
    ),
    "stiff": _esdirk5(),
}
