"""Reads, splits and encodes files, arrays and synthetic datasets, without importing torch."""

from adaptnet.data.dataset import Dataset, Split
from adaptnet.data.encoder import Encoder, Input
from adaptnet.data.loading import create_memory_source, get_source_cache_key, read_source
from adaptnet.data.preparation import prepare_dataset
from adaptnet.data.source import DataSource

__all__ = [
    "DataSource",
    "Dataset",
    "Encoder",
    "Input",
    "Split",
    "create_memory_source",
    "get_source_cache_key",
    "prepare_dataset",
    "read_source",
]
