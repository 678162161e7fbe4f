"""The settings schema and YAML recipes."""
