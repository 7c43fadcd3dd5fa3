"""The three components in the Hub's folder layout."""
