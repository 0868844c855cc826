"""Models with closed forms."""
