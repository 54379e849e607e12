"""``python -m anydnn`` is the ``anydnn`` command."""

from anydnn.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
