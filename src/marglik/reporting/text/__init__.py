"""Results as paragraphs, tables and JSON fields."""
