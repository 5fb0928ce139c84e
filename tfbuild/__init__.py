"""tfbuild gets a machine the fastest TensorFlow that runs correctly on it."""

__version__ = "0.2.0"
