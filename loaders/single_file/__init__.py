"""The three components in Comfy-Org's single-file layout."""
