"""Readers for CSV files, workbooks, Parquet files, DataFrames and arrays."""
