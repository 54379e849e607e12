"""A view of any array, one small adapter per array library, and `Array`."""
