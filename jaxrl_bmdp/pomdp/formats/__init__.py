"""Readers and writers of the file formats of other POMDP programs."""
