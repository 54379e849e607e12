"""Every workload, by ID. Each file here holds one family, as a list called ``ROWS``."""

import importlib
import pkgutil

ROWS = {
    row.id: row
    for family in pkgutil.iter_modules(__path__)
    for row in importlib.import_module(f"{__name__}.{family.name}").ROWS
}
