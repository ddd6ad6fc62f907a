"""The training recipe and loop, on one replica or many."""
