"""Self-tests of a device, for `masksweep doctor` and `make gpu-check`.

Each runs a small real job on the device and compares it with a simple CPU result. They need only torch and timm.
"""
