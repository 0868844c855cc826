"""Readers of text tables, workbooks, Parquet files and data frames."""
