"""`nn.DataParallel` on two real MPI ranks. The scenarios are in ranks.py."""

from pathlib import Path

import pytest

import anydnn as dnn
from anydnn import nn
from tests.mpi import on_two_ranks


def test_two_ranks_pass_every_scenario(device, tmp_path):
    printed = on_two_ranks(Path(__file__).with_name("ranks.py"), device, tmp_path)
    assert printed.count("passed") == 2


def test_comm_must_be_a_communicator():
    with pytest.raises(dnn.DTypeError, match="comm must be an mpi4py communicator; got int"):
        nn.DataParallel(nn.SGD(nn.Dense(1, 1), 1), 2)
