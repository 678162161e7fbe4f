"""Driver-side entry points, which choose between this process and Ray."""
