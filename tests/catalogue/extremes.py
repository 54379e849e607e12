"""Extreme values for a drawn call: only those whose answer is well defined with float32 sums.

Each function changes the arguments in place, and returns what the comparison has to know.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.catalogue.draw import arrays
from tests.samples import DTYPES, values

_ENDLESS = 1e100
_PRODUCTS = ("conv", "conv_transpose", "dense", "matmul")
_ADJOINTS = tuple(f"{op}_backward_{of}" for op in _PRODUCTS[:2] for of in ("data", "filter"))
_SCALABLE = (*_PRODUCTS, *_ADJOINTS, "conv_backward_bias", "max_pool", "avg_pool", "pad", "resize")
_CHOOSING = ("max_pool", "adaptive_max_pool", "minimum", "maximum", "pad", "concat", "transform")
_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm")


class Values(NamedTuple):
    name: str = ""
    magnitude: float = 1.0
    """Of the terms in a result, if they are huge."""
    has_nan: bool = False
    may_add_nans: bool = False
    """Whether a NaN passes in the place of a number."""
    may_blend: bool = True
    may_repeat: bool = True
    """Whether an operand may be broadcast."""
    is_mixed: bool = False
    """Whether huge values lie among ordinary ones, whose errors they must not excuse."""

    def for_reference(self, a):
        """A limit is found from far out, so that it does not rest on the reference's infinities."""
        return np.clip(a, -_ENDLESS, _ENDLESS) if self.is_mixed else a

    def from_reference(self, a):
        return np.where(abs(a) > _ENDLESS**0.9, np.copysign(np.inf, a), a) if self.is_mixed else a


ORDINARY = Values()


def _first(arguments):
    return next(name for name, a in arrays(arguments).items() if a.dtype in DTYPES)


def _plant(d, a, *specials):
    for special in specials if a.size else ():
        a.flat[d.values.integers(a.size)] = special


def _change(arguments, function, *names):
    for name in names:
        if (a := arguments.get(name)) is not None:
            arguments[name] = np.asarray(function(values(a))).astype(a.dtype)


def _keep_activation(d, arguments, *kinds):
    if arguments.get("activation") not in (None, *kinds):
        arguments |= {"activation": d.one_of(None, *kinds), "coef": None}


def with_nan(name, d, arguments):
    """Not in the operand that meets the padding, whose zeros an engine may multiply or skip."""
    operand = "x" if name == "conv_backward_filter" else _first(arguments)
    _plant(d, arrays(arguments)[operand], np.nan)
    return Values("a NaN", has_nan=True, may_add_nans=name not in (*_PRODUCTS, *_ADJOINTS))


def _scaled(name, d, arguments):
    """By a power of two, which changes nothing else where the result scales with the input."""
    power = d.one_of(-8, 8) if d.dtype == np.float16 else d.one_of(-90, -40, 40, 100)
    _keep_activation(d, arguments, "relu", "leaky_relu")
    _change(arguments, lambda a: a * 2.0**power, _first(arguments), "bias", "residual")
    return Values(f"times 2^{power}", max(2.0**power, 1), may_blend=power > 0)


def _overflowing(name, d, arguments, sign):
    """Sums of about 2^17, past the end of float16."""
    first, second = [*arrays(arguments)][:2]
    if name.endswith("_filter"):
        terms = min(arguments[n].size for n in (first, second)) / max(arguments["w_shape"])
    elif name == "matmul":
        terms = arguments["a"].shape[-1] ** 0.5
    else:
        terms = math.prod(arguments["w"].shape[1:]) ** 0.5  # the weights are that much smaller
    factor = min((2**17 / max(terms, 1)) ** 0.5, 2**9)
    _change(arguments, lambda a: abs(a) * sign * factor, first)
    _change(arguments, lambda a: abs(a) * factor, second)
    _keep_activation(d, arguments, "relu")
    return Values("sums near 2^17", 2**17, may_blend=False)


def _rescued(name, d, arguments):
    """By `alpha`, by an activation, or by nothing, which has to give an infinity."""
    rescues = [{}] + [{"alpha": 2**-6}] * (name not in ("dense", "matmul"))
    rescues += [{"activation": "leaky_relu", "coef": 2**-6}] * ("activation" in arguments)
    rescue = d.one_of(*rescues)
    found = _overflowing(name, d, arguments, -1 if "coef" in rescue else d.one_of(-1, 1))
    arguments |= rescue
    return found


def _infinite_term(name, d, arguments):
    """Where it meets a zero that an engine has added it gives NaN, but it is never lost."""
    operand = "x" if name == "conv_backward_filter" else _first(arguments)
    _plant(d, arrays(arguments)[operand], d.one_of(np.inf, -np.inf))
    _keep_activation(d, arguments, "relu", "leaky_relu")
    return Values("an infinity", may_add_nans=True, may_blend=False, may_repeat=False)


def _near_the_top(name, d, arguments):
    """Their mean fits float16, and their sum does not."""
    if name == "reduce":
        arguments["kind"] = "mean"
    _change(arguments, lambda a: 30000 + 1000 * a, "x")
    return Values("near 30,000", may_blend=False)


def _shifted(name, d, arguments):
    """A mean so far above the spread that sums of squares, or bare powers, would lose it."""
    mean = d.one_of(-1, 1) * {"bfloat16": 16, "float16": 100}.get(d.dtype.name, 3000)
    _change(arguments, lambda a: a + mean, _first(arguments), "running_mean")
    return Values(f"plus {mean}", may_repeat=False)


def _squares_overflow(name, d, arguments):
    """Those of float16 fit float32, and so must be right. Others may give NaN."""
    power = 12 if d.dtype == np.float16 else d.one_of(58, 62, 64, 70, 100)
    _keep_activation(d, arguments)
    _change(arguments, lambda a: a * 2.0**power, "x")
    may_add_nans = d.dtype.name in ("float32", "bfloat16")
    return Values(f"times 2^{power}", may_add_nans=may_add_nans, may_blend=False, may_repeat=False)


def _squares_vanish(name, d, arguments):
    power = -8 if d.dtype == np.float16 else -80
    _keep_activation(d, arguments)
    _change(arguments, lambda a: a * 2.0**power, "x")
    return Values(f"times 2^{power}", may_repeat=False)


def _limits(name, d, arguments):
    limits = ml_dtypes.finfo(np.float16 if d.dtype == np.float16 else np.float32)
    top = float(limits.max)
    sizes = np.inf, 0.8 * top, 2 * top**0.5, 2 * top ** (1 / 3), 90, 20, 1024 * float(limits.tiny)
    _plant(d, arguments["x"], *(sign * size for size in sizes[::-1] for sign in (1, -1)))
    return Values("limits", may_blend=False, is_mixed=True)


def _infinite(name, d, arguments):
    """For the ops that only choose or move values."""
    _plant(d, arrays(arguments)[_first(arguments)], np.inf, -np.inf)
    return Values("infinities", may_blend=False, may_repeat=False)


def _hidden(name, d, arguments):
    """A score of -inf, among others."""
    x = arguments["x"]
    if math.prod(x.shape[axis] for axis in np.atleast_1d(arguments["axis"])) > 1:
        _plant(d, x, -np.inf)
    return Values("a -inf", may_blend=False, may_repeat=False)


def applied(name, d, arguments, is_differentiated):
    """One of the kinds that suit the op. In a gradient, an infinity might meet the padding."""
    kinds = [_scaled] * (name in _SCALABLE)
    if d.dtype == np.float16:
        kinds += [_rescued] * 2 * (name in (*_PRODUCTS, *_ADJOINTS))
        kinds += [_near_the_top] * (name in ("avg_pool", "adaptive_avg_pool", "reduce"))
    kinds += [_infinite_term] * (name in (*_PRODUCTS, *_ADJOINTS) and not is_differentiated)
    if name in _NORMS:
        kinds += [_shifted, _squares_overflow, _squares_vanish]
    kinds += [_shifted] * (name in ("softmax", "log_softmax", "cross_entropy"))
    kinds += [_hidden] * (name in ("softmax", "log_softmax"))
    kinds += [_limits] * (name == "activation")
    kinds += [_infinite] * (name in _CHOOSING)
    return d.one_of(*kinds)(name, d, arguments) if kinds else ORDINARY
