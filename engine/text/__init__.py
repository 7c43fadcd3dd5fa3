"""Prompt checks, tokenisation and the text encoder."""
