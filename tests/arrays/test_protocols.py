"""Arrays that are known only through DLPack or the CUDA array interface, and `Array` as one."""

import gc
import weakref

import numpy as np
import pytest

import anydnn as dnn
from tests import libraries
from tests.samples import FORMS, assert_equal, broadcast, channels_last, on, random, values


class DLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class Interface:
    def __init__(self, array, **changes):
        self._array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def _relu(x):
    return dnn.activation(x, "relu")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("protocol", [DLPack, OldDLPack])
def test_dlpack_is_read_and_written(protocol, form, device):
    host = form(random((2, 3, 4)))
    x, out = on(device, host, form(np.full_like(host, np.nan)))
    assert type(_relu(protocol(x))) is type(x)
    foreign = protocol(out)
    assert dnn.activation(protocol(x), "relu", out=foreign) is foreign
    assert_equal(out, np.maximum(host, 0))


@pytest.mark.parametrize("form", [*FORMS, broadcast])
@pytest.mark.parametrize("protocol", [DLPack, Interface])
def test_an_array_is_exported_as_it_lies(protocol, form, dtype, gpu):
    host = form(random((2, 3, 4), dtype))
    back = dnn.to_numpy(protocol(on(gpu, host)))
    assert back.dtype == dtype
    assert_equal(back, host)


def test_read_only_memory_is_read_and_never_written(device):
    x = on(device, [1, -1])
    if device == "cpu":
        x.flags.writeable = False
        foreign = DLPack(x)
    else:
        foreign = Interface(x, data=(x.__cuda_array_interface__["data"][0], True))
    assert_equal(_relu(foreign), [1, 0])
    with pytest.raises(dnn.ArgumentError, match="activation: out is read-only"):
        dnn.activation(on(device, [5, 5]), "relu", out=foreign)
    assert_equal(x, [1, -1])


def test_a_borrowed_array_is_given_back():
    x = random(4)
    watch = weakref.ref(x)
    _relu(DLPack(x))
    del x
    assert watch() is None


def test_another_kind_of_device_is_refused():
    class Elsewhere(DLPack):
        def __dlpack_device__(self):
            return 10, 0

    with pytest.raises(dnn.ArgumentError, match="activation: x is on DLPack device type 10"):
        _relu(Elsewhere(random(3)))


def test_interfaces_that_cannot_be_honoured_are_refused(gpu):
    x = on(gpu, random(8))
    with pytest.raises(dnn.DTypeError, match="x is a masked array"):
        _relu(Interface(x, mask=Interface(x)))
    with pytest.raises(dnn.ArgumentError, match="x has strides"):
        _relu(Interface(x, shape=(4,), strides=(6,)))
    with pytest.raises(dnn.DTypeError, match="x has dtype"):
        _relu(Interface(x, typestr=">f4"))


@pytest.mark.parametrize("protocol", [DLPack, Interface])
def test_empty_and_scalar_arrays(protocol, gpu):
    assert _relu(protocol(dnn.to_device(random((0, 3)), gpu))).shape == (0, 3)
    assert_equal(_relu(protocol(dnn.to_device(np.float32(2), gpu))), 2)


@pytest.mark.parametrize(
    ("name", "module", "function", "protocol"),
    [
        ("torch-gpu", "torch", "from_dlpack", DLPack),
        ("torch-gpu", "torch", "as_tensor", Interface),
        ("cupy-gpu", "cupy", "from_dlpack", DLPack),
        ("cupy-gpu", "cupy", "asarray", Interface),
        ("numba-gpu", "numba.cuda", "as_cuda_array", Interface),
    ],
)
def test_libraries_take_an_array_in_place_and_keep_it_alive(name, module, function, protocol):
    library = libraries.load(name)
    host = random((2, 3, 4)) if "numba" in name else channels_last(random((2, 3, 4)))
    array = dnn.to_device(host, "cuda")
    keywords = {"device": "cuda"} if function == "as_tensor" else {}
    taken = getattr(pytest.importorskip(module), function)(protocol(array), **keywords)
    dnn.activation(array, "relu", out=array)
    del array
    gc.collect()
    litter = [dnn.to_device(np.full_like(host, np.nan), "cuda") for _ in range(4)]
    assert_equal(library.get(taken), np.maximum(host, 0))
    assert np.isnan(values(litter[-1])).all()


@pytest.mark.parametrize("protocol", [DLPack, Interface])
def test_cupys_flipped_views_through_either_protocol(protocol):
    cupy = libraries.load("cupy-gpu")
    x, w = cupy.put(np.float32([[[1, 2, 3, 4, 5]]])), cupy.put(np.float32([[[1, 10]]]))
    y = dnn.conv(protocol(x[..., ::-1]), w)
    assert type(y) is dnn.Array
    assert_equal(y, [[[45, 34, 23, 12]]])
