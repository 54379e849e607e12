from concurrent.futures import ThreadPoolExecutor

import anydnn as dnn
from anydnn.cuda import driver
from anydnn.cuda.device import CPU, Device, parse
from tests.samples import on


def test_each_listed_device_is_one_object():
    assert parse(" CPU ") is CPU
    for name in dnn.devices():
        assert parse(name) is parse(name)
        assert str(parse(name)) == name


def test_a_profile_describes_a_gpu_that_is_not_here(profile):
    device = Device.from_profile(profile)
    assert (device.capability, device.multiprocessors) == (90, 132)
    assert device.is_gpu
    assert not device.has_context


def test_a_call_leaves_a_new_thread_without_a_context(gpu):
    def work():
        y = dnn.to_numpy(dnn.activation(on(gpu, [1, -1]), "relu"))
        return y.tolist(), int(driver.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == ([1, 0], 0)


def test_a_hidden_gpu_leaves_the_cpu(python):
    code = "import anydnn; print(anydnn.devices())"
    assert python(code, CUDA_VISIBLE_DEVICES="") == "['cpu']"
