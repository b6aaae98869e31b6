"""Parsers and type heuristics for arrays of cells, independent of the file format."""
