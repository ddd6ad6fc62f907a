"""The store: the only truth about what has been done."""
