"""What to compute: a frozen, hashable record per op and pass, with its checks and shapes."""
