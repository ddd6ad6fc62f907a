"""The store: a folder or bucket that holds every finished step, and is the only record of what has been done."""
