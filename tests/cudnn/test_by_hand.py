import re

import pytest


def test_the_example_times_algorithms_and_agrees_with_numpy(gpu, capsys):
    from examples import by_hand

    by_hand.main()
    out = capsys.readouterr().out
    assert re.search(r"gemm .* us .* bytes", out)
    assert 1 < float(re.search(r"tanh: ([\d.]+) us", out)[1]) < 1e5
    errors = [float(error) for error in re.findall(r"NumPy by (\S+)", out)]
    assert errors == pytest.approx([0, 0], abs=5e-3)
