"""Reference pictures, masks and sizes."""
