import math

import numpy as np
import pytest
from hypothesis import given

import anydnn as dnn
from tests import formulas
from tests.cases import BLENDS, KINDS, MODES, draws, examples, extents, filters
from tests.reference import check, torch
from tests.samples import FORMS, broadcast, channels_last, on, random, row_major, values


def _geometry(draw, transposed):
    """The shapes of x and w, and keywords that suit them."""
    rank = draw.one_of(1, 2, 2, 3)
    kernel = draw.each(rank, *(1, 2, 3, 3, 5)[: 6 - rank])
    stride, dilation = draw.each(rank, 1, 1, 2, 3), draw.each(rank, 1, 1, 1, 2)
    groups, c, k = draw.one_of(
        (1, draw.between(1, 5), draw.between(1, 5)),
        (1, draw.one_of(8, 16), draw.one_of(8, 24)),
        (draw.between(2, 3), draw.one_of(2, 3, 8), draw.one_of(1, 2, 8)),
        (draw.one_of(3, 8), 1, draw.one_of(1, 2)),
    )
    keywords = {"stride": stride, "dilation": dilation, "groups": groups}
    keywords["flip"] = draw.one_of(False, False, True)
    reach = extents(kernel, dilation)
    if transposed:
        keywords["padding"] = draw.padding([1 + (n > 2) for n in reach], "same", "valid")
        bounds = map(max, stride, dilation)
        keywords["output_padding"] = tuple(draw.between(0, bound - 1) for bound in bounds)
        spatial, w = draw.spatial([3] * rank), (groups * c, k, *kernel)
    else:
        keywords["padding"] = draw.padding([3] * rank, "same", "valid", "full")
        keywords["padding_mode"] = draw.one_of("zeros", "zeros", draw.one_of(*MODES))
        spatial, w = draw.spatial(reach), (groups * k, c, *kernel)
    return (draw.between(1, 3), groups * c, *spatial), w, keywords


def _result_shape(formula, x, w, keywords):
    return tuple(formula(x=torch.zeros(x), w=torch.zeros(w), **keywords).shape)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.brief_without("float64")
@examples(20)
@given(draw=draws())
def test_any_geometry_form_and_epilogue(name, dtype, draw):
    formula = getattr(formulas, name)
    x, w, geometry = _geometry(draw, name == "conv_transpose")
    y = _result_shape(formula, x, w, geometry)
    fan_in = x[1] // geometry["groups"] * math.prod(w[2:])
    arrays = {"x": random(x, dtype), "w": filters(w, dtype, fan_in)}
    if draw.one_of(False, True):
        arrays["bias"] = random(y[1], dtype, 0.5)
    if name == "conv" and draw.one_of(False, False, True):
        arrays["residual"] = random(y, dtype, 0.5)
    arrays, keywords = draw.placed(arrays)
    check(getattr(dnn, name), formula, arrays, **geometry, **keywords, **draw.activation())


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("suffix", "wanted", "other"), [("data", "x", "w"), ("filter", "w", "x")])
@examples(6)
@given(draw=draws())
@pytest.mark.brief_without("bfloat16")
def test_adjoints_on_their_own(name, suffix, wanted, other, dtype, draw):
    formula = getattr(formulas, name)
    x, w, geometry = _geometry(draw, name == "conv_transpose")
    shapes = {"dy": _result_shape(formula, x, w, geometry), "x": x, "w": w}
    arrays, keywords = draw.placed({n: random(shape, dtype) for n, shape in shapes.items()})
    keywords[f"{wanted}_shape"] = arrays.pop(wanted).shape
    op = getattr(dnn, f"{name}_backward_{suffix}")
    check(op, formulas.adjoint(formula, wanted), arrays, wrt=(), **geometry, **keywords)


@examples(10)
@given(draw=draws())
def test_bias_adjoint_sums_all_but_the_channels(dtype, draw):
    def reference(dy, layout="channels_first"):
        return dy.movedim(1 if layout == "channels_first" else -1, 0).flatten(1).sum(1)

    shape = (draw.between(1, 9), draw.one_of(1, 5, 32), *draw.spatial([1] * draw.between(1, 3)))
    arrays, keywords = draw.placed({"dy": random(shape, dtype)})
    check(dnn.conv_backward_bias, reference, arrays, wrt=(), **keywords)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@examples(10)
@given(draw=draws())
def test_adjoint_identities(name, device, draw):
    x_shape, w_shape, geometry = _geometry(draw, name == "conv_transpose")
    x, w = on(device, random(x_shape, np.float64), random(w_shape, np.float64))
    y = getattr(dnn, name)(x, w, **geometry)
    dy = on(device, random(y.shape, np.float64))
    dx = getattr(dnn, f"{name}_backward_data")(dy, w, x_shape, **geometry)
    dw = getattr(dnn, f"{name}_backward_filter")(dy, x, w_shape, **geometry)
    terms = values(y) * values(dy)
    expected = pytest.approx(terms.sum(), abs=1e-13 * np.abs(terms).sum(), rel=0)
    assert (values(x) * values(dx)).sum() == expected
    assert (values(w) * values(dw)).sum() == expected


LAYERS = {
    "stem": ((2, 3, 38, 38), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "3x3": ((2, 64, 14, 14), (64, 64, 3, 3), {"padding": 1}),
    "3x3-strided": ((2, 32, 15, 14), (64, 32, 3, 3), {"stride": 2, "padding": 1}),
    "1x1": ((3, 64, 7, 9), (136, 64, 1, 1), {}),
    "depthwise": ((2, 40, 19, 33), (40, 1, 3, 3), {"groups": 40, "padding": "same"}),
    "grouped": ((2, 32, 9, 9), (64, 8, 3, 3), {"groups": 4, "padding": 1}),
    "audio": ((2, 16, 300), (32, 16, 5), {"dilation": 4, "padding": [(16, 0)]}),
    "volume": ((1, 8, 6, 9, 10), (16, 8, 3, 3, 3), {"padding": 1}),
    "one-channel": ((1, 1, 70, 133), (1, 1, 5, 5), {"padding": "same", "flip": True}),
}


@pytest.mark.parametrize("form", [row_major, channels_last])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.brief_without("bfloat16", "float64")
def test_layers_of_real_networks(layer, form, dtype):
    x, w, geometry = LAYERS[layer]
    arrays = {"x": random(x, dtype), "w": filters(w, dtype), "bias": random(w[0], dtype, 0.5)}
    arrays = {name: form(a) for name, a in arrays.items()}
    check(dnn.conv, formulas.conv, arrays, **geometry, activation="relu")


def _block(dtype=np.float16):
    return {
        "x": random((2, 8, 6, 5), dtype),
        "w": filters((16, 8, 3, 3), dtype),
        "bias": random(16, dtype, 0.5),
        "residual": random((2, 16, 6, 5), dtype, 0.5),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_fused_activation(kind):
    arrays = {name: channels_last(a) for name, a in _block().items()}
    check(dnn.conv, formulas.conv, arrays, padding=1, activation=kind, coef=KINDS[kind])


@pytest.mark.parametrize("form", [*FORMS[1:], broadcast])
@pytest.mark.parametrize("name", ["x", "w", "bias", "residual"])
def test_one_operand_in_another_form(name, form):
    arrays = _block()
    check(dnn.conv, formulas.conv, arrays | {name: form(arrays[name])}, padding=1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("blend", [None, *BLENDS], ids=str)
def test_blending_into_any_form(blend, form):
    keywords = {"padding": 1, "activation": "relu", "blend": blend, "form": form}
    check(dnn.conv, formulas.conv, _block(np.float32), **keywords)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes_are_pytorchs(mode):
    def reference(x, w, padding, padding_mode):
        layer = torch.nn.Conv2d(2, 3, 3, padding=padding, padding_mode=padding_mode, bias=False)
        return torch.func.functional_call(layer, {"weight": w}, x)

    arrays = {"x": random((2, 2, 5, 6)), "w": random((3, 2, 3, 3))}
    check(dnn.conv, reference, arrays, padding=(2, 1), padding_mode=mode)


@pytest.mark.parametrize(("stride", "dilation", "extra"), [(2, 1, 1), (1, 3, 2), (3, 2, 2)])
def test_output_padding_is_pytorchs(stride, dilation, extra):
    def reference(x, w, **keywords):
        return torch.nn.functional.conv_transpose2d(x, w, **keywords)

    arrays = {"x": random((2, 4, 5, 6)), "w": random((4, 3, 3, 2))}
    keywords = {"stride": stride, "dilation": dilation, "output_padding": extra}
    check(dnn.conv_transpose, reference, arrays, padding=1, groups=2, **keywords)


@pytest.mark.parametrize("padding", ["full", "same", "valid"])
def test_flip_gives_the_convolution_of_signal_processing(padding, device):
    x, w = random(20, np.float64), random(5, np.float64)
    y = dnn.conv(*on(device, x[None, None], w[None, None]), padding=padding, flip=True)
    np.testing.assert_allclose(values(y)[0, 0], np.convolve(x, w, padding), atol=1e-13)


def test_a_kernel_may_be_larger_than_the_input_that_is_padded():
    arrays = {"x": random((2, 3, 2, 1)), "w": random((4, 3, 5, 5))}
    check(dnn.conv, formulas.conv, arrays, padding="same")
