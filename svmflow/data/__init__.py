"""The typed table: column schemas, datasets and their profile."""
