"""The OpenAI-style routes, and a client for them."""
