"""cuDNN's own log, through `logging`."""

import atexit
import ctypes
import logging

from anydnn.cudnn import api

_logger = logging.getLogger("anydnn.cudnn")
_LEVELS = {
    api.cudnnSeverity_t.CUDNN_SEV_FATAL: logging.CRITICAL,
    api.cudnnSeverity_t.CUDNN_SEV_ERROR: logging.ERROR,
    api.cudnnSeverity_t.CUDNN_SEV_WARNING: logging.WARNING,
    api.cudnnSeverity_t.CUDNN_SEV_INFO: logging.DEBUG,
}


def set_log_level(level: int | str | None) -> None:
    """Send cuDNN's messages to the logger ``"anydnn.cudnn"``, for the whole process.

    Parameters
    ----------
    level : int, str or None
        ``"ERROR"`` logs why calls fail, ``"WARNING"`` also why engines decline, and ``"DEBUG"``
        every call with its arguments, which is slow. It becomes the logger's level too.
        ``None`` stops the log.
    """
    _logger.setLevel(logging.NOTSET if level is None else level)
    _logger.disabled = level is None  # Once it has been given a mask, cuDNN reports every error.
    wanted = [kind for kind, at in _LEVELS.items() if level is not None and at >= _logger.level]
    api.cudnnSetCallback(sum(1 << severity for severity in wanted), None, _callback)
    atexit.unregister(set_log_level)
    if wanted:  # Threads that outlive the interpreter must not call into it.
        atexit.register(set_log_level, None)


def _receive(severity: int, _data: int, _details: int, message: int) -> None:
    lines = []
    while line := ctypes.string_at(message):  # Each line ends in a null, and so does the message.
        lines.append(line.decode(errors="replace"))
        message += len(line) + 1
    if lines and "cudnnGetLastErrorString" not in lines[0]:  # We call it before every other.
        _logger.log(_LEVELS[api.cudnnSeverity_t(severity)], "%s", "\n".join(lines))


_callback = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_void_p] * 3)(_receive)
