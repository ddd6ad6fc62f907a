"""Building blocks that all of masksweep shares: errors, settings, the plug-in registry, devices, masks and hashing."""
