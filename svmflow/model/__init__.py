"""The table model, its file format and its migrations."""
