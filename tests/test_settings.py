import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anydnn as dnn
from anydnn import settings
from anydnn.settings import Options, current


@pytest.fixture(autouse=True)
def _own_defaults(monkeypatch):
    monkeypatch.setattr(settings, "_defaults", settings._defaults)


def _in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(current).result()


def test_the_defaults():
    expected = {"tune": False, "workspace_limit": None, "deterministic": False, "tf32": False}
    assert current()._asdict() == expected | {"engine": None, "fft": None}


def test_blocks_nest_and_end_even_on_an_error():
    with dnn.options(tune=True, workspace_limit=np.int64(8)):
        with pytest.raises(KeyError) as caught, dnn.options(tune=False, tf32=True):
            raise KeyError(current())
        assert caught.value.args == (Options(tf32=True, workspace_limit=8),)
        with dnn.options(workspace_limit=None):
            assert current() == Options(tune=True)
        assert current() == Options(tune=True, workspace_limit=8)
    assert current() == Options()


def test_a_block_is_for_its_thread_and_configure_for_all():
    dnn.configure(tf32=True)
    with dnn.options(deterministic=True):
        assert current() == Options(tf32=True, deterministic=True)
        assert _in_another_thread() == Options(tf32=True)


def test_tasks_that_interleave_keep_their_own():
    async def task(limit):
        with dnn.options(workspace_limit=limit):
            await asyncio.sleep(0)
            return current().workspace_limit

    async def both():
        return await asyncio.gather(task(1), task(2))

    assert asyncio.run(both()) == [1, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("benchmark", True),
        ("tune", "yes"),
        ("tf32", None),
        ("workspace_limit", -1),
        ("workspace_limit", "64MB"),
        ("workspace_limit", True),
        ("engine", "cuDNN"),
    ],
)
def test_a_bad_option_changes_nothing(name, value):
    with pytest.raises(dnn.ArgumentError, match=name), dnn.options(**{name: value}):
        pass
    with pytest.raises(dnn.ArgumentError, match=name):
        dnn.configure(deterministic=True, **{name: value})
    assert current() == Options()
