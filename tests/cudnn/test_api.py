import ctypes
import pickle

import pytest

from anydnn.cudnn import Descriptor, _calls, api
from anydnn.errors import CudnnError, LibraryError

FUNCTIONS = [name for name, value in vars(api).items() if name[:5] == "cudnn" and name[-2:] != "_t"]


@pytest.fixture
def tensor():
    descriptor = ctypes.c_void_p()
    api.cudnnCreateTensorDescriptor(ctypes.byref(descriptor))
    yield descriptor
    api.cudnnDestroyTensorDescriptor(descriptor)


def test_integers_enums_and_arrays_reach_the_library(tensor):
    shape, strides = (ctypes.c_int * 4)(2, 3, 5, 7), (ctypes.c_int * 4)(105, 35, 7, 1)
    api.cudnnSetTensorNdDescriptor(tensor, api.cudnnDataType_t.CUDNN_DATA_DOUBLE, 4, shape, strides)
    size = ctypes.c_size_t()
    api.cudnnGetTensorSizeInBytes(tensor, ctypes.byref(size))
    assert size.value == 2 * 3 * 5 * 7 * 8


def test_doubles_reach_the_library():
    lrn, n = ctypes.c_void_p(), ctypes.c_uint()
    values = [ctypes.c_double() for _ in range(3)]
    api.cudnnCreateLRNDescriptor(ctypes.byref(lrn))
    api.cudnnSetLRNDescriptor(lrn, 5, 1e-4, 0.75, 2)
    api.cudnnGetLRNDescriptor(lrn, ctypes.byref(n), *map(ctypes.byref, values))
    api.cudnnDestroyLRNDescriptor(lrn)
    assert [n.value, *(value.value for value in values)] == [5, 1e-4, 0.75, 2]


def test_a_failure_names_the_call_the_status_and_the_reason():
    with pytest.raises(CudnnError, match=r"CUDNN_STATUS_BAD_PARAM: .*_nbDims") as caught:
        Descriptor("tensor").finalize()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.call, error.status) == ("cudnnBackendFinalize", 2000)


def test_a_failure_does_not_borrow_the_reason_of_an_earlier_one():
    incomplete = Descriptor("tensor")
    assert _calls.unchecked("cudnnBackendFinalize")(incomplete.address) == 2000
    with pytest.raises(CudnnError) as caught:
        api.cudnnBackendExecute(None, None, None)
    assert "_nbDims" not in caught.value.message


def test_a_function_resolves_unless_it_is_newer_than_the_library(library):
    missing = []
    for name in FUNCTIONS:
        try:
            _calls.unchecked(name)
        except LibraryError:
            missing.append(name)
    assert len(FUNCTIONS) - len(missing) > 200
    assert [name for name in missing if _calls.declared[name][1] <= library.version] == []


def test_a_missing_function_says_which_version_has_it(monkeypatch):
    monkeypatch.setattr(_calls, "declared", dict(_calls.declared))

    @_calls.bind(release=99901)
    def cudnnOfTheFuture(): ...

    with pytest.raises(LibraryError, match=r"cudnnOfTheFuture is in cuDNN 9\.99\.1, but not in 9"):
        cudnnOfTheFuture()
