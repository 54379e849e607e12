"""Running a script on two MPI ranks of this machine."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def on_two_ranks(*args):
    """What Python prints. Under ``-m mpi4py``, an exception on one rank ends the other too."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not (mpiexec and find_spec("mpi4py")):
        pytest.skip("needs mpi4py and mpiexec")
    pythons = [mpiexec, "-n", "2", sys.executable]
    trial = subprocess.run([*pythons, "-V"], capture_output=True, text=True)
    if trial.returncode:  # Open MPI refuses to run as root, for example
        pytest.skip(f"mpiexec does not start two ranks: {trial.stderr}")
    command = [*pythons, "-m", "mpi4py", *args]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "120"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
