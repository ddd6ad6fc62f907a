"""From a grid's cells to steps, their ids and their cost."""
