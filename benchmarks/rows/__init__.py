"""Every workload, by ID. Each file holds one family."""

from benchmarks.rows import conv, cpu, dense, host, pool

ROWS = {row.id: row for family in (conv, pool, dense, host, cpu) for row in family.ROWS}
