"""A cell's steps on its replicas: typed messages, and no Ray."""
