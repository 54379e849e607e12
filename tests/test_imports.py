"""A first call imports and loads only what it needs, and every public name is still there."""

import ast
import pickle
from importlib import import_module
from pathlib import Path

import pytest

import anydnn as dnn
from anydnn import cudnn, engines
from anydnn.engines.engine import ENGINES


@pytest.mark.parametrize("package", [dnn, cudnn], ids=lambda package: package.__name__)
def test_each_public_name_is_the_one_that_type_checkers_see(package):
    nodes = ast.walk(ast.parse(Path(package.__file__).read_text()))
    declared = {
        alias.name: node.module
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for name in package.__all__:
        assert getattr(package, name) is getattr(import_module(declared[name]), name)
    assert not hasattr(package, "nothing")


def test_names_are_listed_and_unpickled_before_their_first_use(python):
    code = f"""
        import pickle, anydnn as dnn
        print(set(dnn.__all__) <= set(dir(dnn)))
        print(pickle.loads({pickle.dumps(dnn.softmax)!r}) is dnn.softmax)
    """
    assert python(code).split() == ["True", "True"]


def test_a_family_has_engines_for_a_problem_only_where_it_is_said_to():
    for family in "cudnn", "kernels":
        engines.load(family)
    for kind, registered in ENGINES.items():
        homes = engines._HOMES.get(kind.__module__.rpartition(".")[2], {})
        for engine in registered:
            if engine.family in homes:
                assert engine.offer.__module__.split(".")[3] in homes[engine.family].split(), kind


def test_a_convolution_on_our_own_kernel_needs_no_cudnn_and_no_other_op(python):
    profile = Path(__file__).parent / "data" / "h100-device.json"
    code = f"""
        import sys, numpy as np, anydnn as dnn
        from anydnn.arrays.numpy import LIBRARY
        from anydnn.arrays.placeholder import Placeholder
        from anydnn.arrays.view import View, channels_last, packed_strides
        from anydnn.cuda.device import Device
        from anydnn.graph import op
        from anydnn.select.routes import Search
        from anydnn.select.winners import recall

        device = Device.from_profile(open({str(profile)!r}).read())
        views = [
            View(shape, packed_strides(shape, channels_last(4)), np.dtype("float16"))
            for shape in [(1, 32, 8, 8), (32, 32, 3, 3)]
        ]
        conv = op.of("test", dnn.conv)
        arguments = conv.bind([Placeholder(view, device, LIBRARY) for view in views], {{}})
        trace = conv.planned(arguments, conv.read(arguments), op.Blend.NONE).trace
        search = Search(trace.tasks[0].problem, trace.target)
        print(recall(search), next(search.routes()).engine.family)
        unwanted = "cudnn._loader transforms ops.norm select.tuning engines.kernels.norm"
        print([name for name in unwanted.split() if "anydnn." + name in sys.modules])
    """
    assert python(code).split() == ["None", "kernels", "[]"]


def test_ml_dtypes_waits_for_the_first_bfloat16(python):
    code = """
        import sys, numpy as np, anydnn as dnn
        x = np.ones((2, 3), np.float32)
        dnn.grad(lambda x: (dnn.dense(x, x) * 2).sum())(x)
        dnn.softmax(x.astype(np.float16))
        print("ml_dtypes" in sys.modules)
        print(dnn.softmax(dnn.transform(x, dtype="bfloat16")).dtype)
    """
    assert python(code).split() == ["False", "bfloat16"]


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("anydnn", "gelu", r"Use activation\(x, 'gelu'\)"),
        ("anydnn", "one_hot", "Use embedding"),
        ("anydnn.nn", "Linear", "Use Dense"),
        ("anydnn.ndimage", "median_filter", "call SciPy for the rest"),
        ("anydnn.signal", "fftconvolve", "Use convolve"),
    ],
)
def test_another_librarys_name_gets_advice(module, name, advice):
    with pytest.raises(AttributeError, match=f"has no attribute '{name}'.*{advice}"):
        getattr(import_module(module), name)
