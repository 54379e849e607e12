import copy
import json

import numpy as np
import pytest

from anydnn.cudnn import Descriptor, api
from anydnn.errors import ArgumentError, CudnnError, DTypeError

HALF = api.cudnnDataType_t.CUDNN_DATA_HALF


def tensor(**changes):
    attributes = {
        "unique_id": 7,
        "data_type": HALF,
        "dimensions": (2, 2**32),
        "strides": [2**32, 1],
        "byte_alignment": 16,
    }
    return Descriptor("tensor", **attributes | changes).finalize()


def test_values_come_back_as_they_were_set():
    described = tensor(is_virtual=True, unique_id=np.int32(9))
    assert described.get("dimensions", int) == [2, 2**32]
    assert described.get("unique_id", int) == [9]
    assert described.get("is_virtual", bool) == [True]
    assert described.get("data_type", api.cudnnDataType_t)[0] is HALF


def test_text_comes_back(profile):
    device = Descriptor("deviceprop", json_representation=profile).finalize()
    (text,) = device.get("json_representation", str)
    assert json.loads(text)["multiProcessorCount"] == 132


def test_every_kind_has_attributes():
    for member in api.cudnnBackendDescriptorType_t:
        kind = member.name.removeprefix("CUDNN_BACKEND_").removesuffix("_DESCRIPTOR").lower()
        try:
            descriptor = Descriptor(kind)
        except CudnnError:  # Newer than the library, or not made by users.
            continue
        with pytest.raises(ArgumentError, match=r"choose from \w"):
            descriptor.set("nonsense", 1)


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(ArgumentError, match=r"'dims' is no attribute of tensor.* dimensions,"):
        tensor(dims=(1, 2))
    with pytest.raises(ArgumentError, match=r"'heuristics' is no kind.* engineheur,"):
        Descriptor("heuristics")


@pytest.mark.parametrize("value", [None, [], [1, 2.0], {1}])
def test_a_value_with_no_c_type_is_refused(value):
    with pytest.raises(DTypeError, match=r"tensor\.strides"):
        tensor(strides=value)


def test_cudnn_refuses_a_value_of_the_wrong_c_type():
    with pytest.raises(CudnnError, match="cudnnBackendSetAttribute"):
        tensor(byte_alignment=16.0)


@pytest.fixture
def destroyed(monkeypatch):
    addresses, destroy = [], api.cudnnBackendDestroyDescriptor
    monkeypatch.setattr(
        api, "cudnnBackendDestroyDescriptor", lambda d: (addresses.append(d), destroy(d))
    )
    return addresses


@pytest.mark.parametrize("closed", [False, True])
def test_a_descriptor_keeps_alive_what_it_points_to(destroyed, closed):
    x = tensor()
    operation = Descriptor("operation_reshape", xdesc=x)
    addresses = [operation.address, x.address]
    if closed:
        x.close()
    del x
    assert not destroyed
    operation.close()
    assert destroyed == addresses


@pytest.mark.parametrize(
    ("kind", "name", "wanted"),
    [
        ("operation_reshape", "xdesc", "tensor"),
        ("operation_resample_fwd", "desc", "resample"),
        ("operationgraph", "ops", "operation_"),
        ("execution_plan", "engine_config", "enginecfg"),
    ],
)
def test_a_descriptor_of_the_wrong_kind_is_refused(kind, name, wanted):
    with pytest.raises(DTypeError, match=f"of kind {wanted}.*, not matmul"):
        Descriptor(kind).set(name, Descriptor("matmul", comp_type=HALF).finalize())
    with pytest.raises(DTypeError, match=f"of kind {wanted}.*, not matmul"):
        Descriptor(kind).descriptors(name, "matmul")


def test_an_integer_that_c_would_wrap_is_refused():
    with pytest.raises(ArgumentError, match="64 signed bits"):
        tensor(unique_id=1 << 64)


def test_a_descriptor_is_destroyed_once_however_it_ends(destroyed):
    first, second = tensor(), tensor()
    addresses = [first.address, second.address]
    with first:
        first.close()
    with pytest.raises(ArgumentError, match="closed"):
        first.get("dimensions", int)
    del first, second
    assert [address for address in destroyed if address in addresses] == addresses


def test_a_descriptor_cannot_be_copied_into_a_double_free():
    with pytest.raises(DTypeError, match="copied"):
        copy.copy(tensor())


def test_exit_is_quiet_with_objects_in_globals_a_cycle_and_a_daemon_thread(python, profile):
    code = f"""
        import threading
        from anydnn import cudnn

        def plan():
            g = cudnn.Graph()
            g.output(g.conv(g.tensor((1, 8, 8, 8), "float32"), g.tensor((8, 8, 3, 3), "float32")))
            return g.configs(profile={profile!r})[0].build()

        def hold(plan):
            threading.Event().wait()

        cycle = [plan(), cudnn.Descriptor("tensor")]
        cycle.append(cycle)
        threading.Thread(target=hold, args=(plan(),), daemon=True).start()
        print("done")
    """
    assert python(code) == "done"
