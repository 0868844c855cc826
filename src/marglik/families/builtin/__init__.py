"""The built-in families of distributions."""
