"""HDF5 and NumPy."""
