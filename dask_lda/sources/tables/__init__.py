"""Parquet, CSV and workbooks as sources."""
