"""Convolution through cuFFT. ``conv/fft.py`` offers it."""
