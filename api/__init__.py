"""The Python class, the command line and the HTTP handlers."""
