"""Results rendered for the terminal and for HTML."""
