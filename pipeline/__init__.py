"""Request -> Job -> Result: check, plan, encode, sample, decode and paste back."""
