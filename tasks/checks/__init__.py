"""Small real jobs on a device, each compared with a plain CPU result. They need only torch and timm."""
