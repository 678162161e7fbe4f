"""Every stored format: its schema, its version and its migrations."""
