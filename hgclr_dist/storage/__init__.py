"""File access through fsspec, and a lock that works on object stores."""
