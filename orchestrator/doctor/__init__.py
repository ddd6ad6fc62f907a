"""`doctor`: whether a sweep would run, and run right, on this machine or cluster."""
