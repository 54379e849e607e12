import copy
import json
import weakref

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


def test_a_descriptor_keeps_alive_what_it_points_to():
    x = tensor()
    operation, alive = Descriptor("operation_reshape", xdesc=x), weakref.ref(x)
    del x
    assert alive().address
    operation.close()
    assert alive() is None


def test_a_descriptor_is_destroyed_once_however_it_ends(monkeypatch):
    destroyed, destroy = [], api.cudnnBackendDestroyDescriptor
    monkeypatch.setattr(
        api, "cudnnBackendDestroyDescriptor", lambda d: (destroyed.append(d), destroy(d))
    )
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
