"""Importing speech: recordings, Kaldi archives and other toolkits' HDF5 files."""
