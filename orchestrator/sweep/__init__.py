"""From a sweep file to its cells."""
