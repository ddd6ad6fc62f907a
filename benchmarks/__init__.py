"""Benchmarks of speed and memory, reported as ratios within one run. Run each as `python -m benchmarks.NAME`."""
