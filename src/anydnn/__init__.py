"""cuDNN for any array."""

__version__ = "0.1.0"
