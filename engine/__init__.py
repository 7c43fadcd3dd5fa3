"""Tensors to tensors. Nothing here knows a file, a budget or a host."""
