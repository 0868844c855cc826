"""The forms that a prior can take."""
