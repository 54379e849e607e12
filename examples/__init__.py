"""Programs that use anydnn as its users would. Each runs as a script."""
