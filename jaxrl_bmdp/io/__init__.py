"""Files: the archive format, serialization, migrations and checkpoints."""
