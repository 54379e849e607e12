import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from anydnn import cudnn
from anydnn.errors import LibraryError


@pytest.fixture(autouse=True)
def library():
    try:
        return cudnn.library()
    except LibraryError as error:
        pytest.skip(f"needs cuDNN: {error}")


@pytest.fixture(scope="session")
def profile():
    """An H100, as cuDNN describes it."""
    recorded = json.loads((Path(__file__).parents[1] / "data" / "h100-device.json").read_text())
    # Releases after the one that recorded the profile insist on this key.
    return json.dumps({"memoryBusWidth": 5120} | recorded)


@pytest.fixture
def python():
    """Run code in a new interpreter, which must exit cleanly, and return what it printed."""

    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
