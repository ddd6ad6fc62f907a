"""What all the science shares: errors, settings, the registry, devices, boxes, hashing and arrays."""
