import logging

import pytest

from anydnn import cudnn
from anydnn.errors import CudnnError


@pytest.fixture
def log(caplog):
    def log(level):
        cudnn.set_log_level(level)
        for _ in range(2):  # the first also brings out what earlier tests have left unreported
            caplog.clear()
            with pytest.raises(CudnnError, match="padA"):
                cudnn.ConvolutionDescriptor(padding=(-7, 0))
        return [(r.levelno, r.getMessage()) for r in caplog.records if r.name == "anydnn.cudnn"]

    yield log
    cudnn.set_log_level(None)


def test_an_error_is_logged_with_all_its_lines(log):
    ((level, message),) = log("ERROR")
    assert level == logging.ERROR
    assert "cudnnSetConvolutionNdDescriptor" in message.splitlines()[0]
    assert "padA[i] < 0" in message


def test_debug_logs_each_call_and_its_arguments(log):
    calls = [message for level, message in log(logging.DEBUG) if level == logging.DEBUG]
    assert any("cudnnSetConvolutionNdDescriptor" in call and "-7" in call for call in calls)
    assert not any("cudnnGetLastErrorString" in call for call in calls)


def test_none_stops_the_log(log, capfd):
    assert log("WARNING")
    assert log(None) == []
    assert capfd.readouterr() == ("", "")


def test_exit_is_quiet_while_logging(python):
    code = """
        import logging
        from anydnn import cudnn
        logging.getLogger().addHandler(logging.NullHandler())
        cudnn.set_log_level("DEBUG")
        kept = cudnn.TensorDescriptor((1, 2, 3, 4))
        print(kept.shape)
    """
    assert python(code) == "(1, 2, 3, 4)"
