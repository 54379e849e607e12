"""The standard normal distribution, which NumPy lacks as it has no erf.

For a >= 0 the tail is ``cdf(-a) = exp(-a**2 / 2) * p((a - 4) / (a + 4)) / (a + 4)``.
Taking out the decay leaves a `p` so smooth that one polynomial serves every `a`, and the tail keeps
its relative accuracy.
"""

import math

import numpy as np

# p interpolated at Chebyshev nodes in 60-digit arithmetic (mpmath.chebyfit), highest power first,
# from a = 0 to where the tail underflows: 15 in float32 and 39 in float64. The relative errors of
# the fits are 1.5e-7 and 2.0e-16.
_SINGLE = (
    0.000434930021,
    0.00160431281,
    -0.00368264699,
    -0.00758433282,
    0.0604405162,
    -0.186510618,
    0.387134148,
    -0.607897205,
    0.755285173,
)
_DOUBLE = (
    2.1976330925973466e-09,
    1.1778492581634052e-08,
    7.275819365679484e-09,
    -7.548408794530701e-08,
    -1.4350074067758307e-07,
    2.654359145965975e-07,
    1.0109156422074605e-06,
    -6.277422341697653e-07,
    -5.914380081034766e-06,
    7.166154819147747e-07,
    3.514272874233549e-05,
    -1.9084176255120743e-06,
    -0.00023109452349699203,
    0.00013334436347723014,
    0.0016308184055919227,
    -0.003479692374410255,
    -0.00754018896310587,
    0.06039657489137532,
    -0.1865218579597736,
    0.3871374007422045,
    -0.607896641971891,
    0.7552851304157515,
)


def normal_pdf(x: np.ndarray) -> np.ndarray:
    density: np.ndarray = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return density


def normal_cdf(x: np.ndarray) -> np.ndarray:
    """Of a float32 or float64 tile."""
    first, *middle, last = _SINGLE if x.itemsize == 4 else _DOUBLE
    scale = 1 / (np.abs(x) + 4)
    t = 1 - 8 * scale
    tail: np.ndarray = first * t
    for coefficient in middle:
        tail += coefficient
        tail *= t
    tail += last
    tail *= scale
    tail *= np.exp(-0.5 * x * x)
    np.subtract(x > 0, tail, out=tail)
    np.abs(tail, out=tail)
    return tail
