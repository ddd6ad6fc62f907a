"""The science of masksweep. Internal: import `masksweep` instead. Nothing here imports Ray or MLflow."""
