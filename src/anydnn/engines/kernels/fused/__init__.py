"""Ops that share a kernel."""
