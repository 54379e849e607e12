"""The test suite. Its folders mirror those of the source."""
