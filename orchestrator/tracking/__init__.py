"""Mirrors the store's results and models to MLflow. The store stays the only record, so the mirror can be rebuilt."""
