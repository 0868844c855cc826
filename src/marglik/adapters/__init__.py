"""Other libraries' models and chains, as a Model or Draws."""
