"""The public functions: signature, docstring and gradient rule. One file per family."""
