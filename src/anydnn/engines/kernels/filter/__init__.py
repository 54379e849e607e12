"""Filters of plain arrays, which work out the boundaries as they read."""
