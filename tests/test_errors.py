import pickle

import pytest

import anydnn as dnn

ERRORS = [
    (dnn.ArgumentError("conv: stride"), ValueError),
    (dnn.DTypeError("conv: x"), TypeError),
    (dnn.UnsupportedError("why"), Exception),
    (dnn.LibraryError("where"), Exception),
    (dnn.CudaError("what"), Exception),
    (dnn.OutOfMemoryError(3 << 30, "cuda:0"), MemoryError),
    (dnn.CudnnError("cudnnCreate", 1001, "its message"), Exception),
]


@pytest.mark.parametrize(("error", "builtin"), ERRORS, ids=lambda item: type(item).__name__)
def test_errors_survive_pickling(error, builtin):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert isinstance(copy, dnn.Error)
    assert isinstance(copy, builtin)


def test_every_kind_of_error_is_among_them():
    ours = {kind for kind in dnn.Error.__subclasses__() if kind.__module__.startswith("anydnn")}
    assert {type(error) for error, _ in ERRORS} == ours


def test_running_out_of_memory_gives_the_size():
    assert "3,221,225,472 bytes (3.00 GiB) on cuda:0" in str(
        dnn.OutOfMemoryError(3 << 30, "cuda:0")
    )


def test_running_out_of_memory_survives_the_pickling_of_dask(python):
    pytest.importorskip("tblib")
    code = """
        import pickle, anydnn as dnn
        from tblib import pickling_support
        pickling_support.install()
        print(pickle.loads(pickle.dumps(dnn.OutOfMemoryError(size=5, device="cpu"))).size)
    """
    assert python(code) == "5"
