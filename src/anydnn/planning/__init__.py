"""From a call to its launches: trace it, choose and tune engines, adapt, remember, run."""
