"""The transformer block in two implementations: the pack's own, and diffusers'."""
