"""Moved to parts.py."""

from .parts import header_of

__all__ = ["header_of"]
