"""The user's terminal: printing messages, showing progress, and handling Ctrl-C and other signals."""
