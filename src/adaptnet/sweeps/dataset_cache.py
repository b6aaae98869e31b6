"""Reads and encodes each data set once, however many jobs train on it."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

from adaptnet import memory
from adaptnet.backends.encoded_dataset import EncodedDataset
from adaptnet.config import DataConfig
from adaptnet.data import DataSource, get_source_cache_key, prepare_dataset
from adaptnet.data.encoder_transfer import drop_targets_on_link_change
from adaptnet.models.input_transform import get_transform_key
from adaptnet.storage.job import Job
from adaptnet.storage.job_source import read_job_source, validate_data_fingerprint
from adaptnet.sweeps.pretrained_checkpoints import PretrainedCheckpoint, PretrainedCheckpointCache
from adaptnet.training.member import Member

# Past this, the oldest data sets are evicted, and encoded again when they are needed.
_MAX_MEMORY_FRACTION = 0.25
_SIZE_RECOUNT_INTERVAL = 128

SourceFactory = Callable[[DataConfig], DataSource]  # of rows that are in memory
DatasetKey = tuple[DataConfig, Literal["float32", "float64"], Hashable, Hashable]


class DatasetCache:
    """Caches encoded data sets, and the validated members that refer to them until they train."""

    def __init__(
        self, source_factory: SourceFactory | None = None, should_retain_source: bool = False
    ) -> None:
        self._source_factory, self._should_retain_source = source_factory, should_retain_source
        self._sources: dict[Hashable, DataSource] = {}  # the latest only, as raw rows are large
        self._datasets: dict[DatasetKey, EncodedDataset] = {}
        self._datasets_by_encoding = WeakValueDictionary[Hashable, EncodedDataset]()
        self._members: defaultdict[DatasetKey, dict[Path, Member]] = defaultdict(dict)
        self.pretrained_checkpoints = PretrainedCheckpointCache()
        self._cached_bytes = 0
        self._capacity_bytes = _MAX_MEMORY_FRACTION * memory.get_available_memory()
        self._lock = threading.RLock()  # Packs train on several threads.

    @staticmethod
    def get_cache_key(job: Job) -> DatasetKey:
        """Return a key of which all but the last item determine how the rows are encoded."""
        config, digest = job.config, job.init_checkpoint_digest
        pretrained_key = digest and (digest, config.trainer.has_log_link)
        return config.data, config.precision, pretrained_key, get_transform_key(config.model)

    def __getitem__(self, job: Job) -> EncodedDataset:
        with self._lock:
            checkpoint = self.pretrained_checkpoints.load_for_job(job)  # sets the key's digest
            if (dataset := self._datasets.get(key := self.get_cache_key(job))) is None:
                dataset = self._encode(job, checkpoint)
                self._evict_to_fit(dataset.nbytes)
                self._datasets[key] = self._datasets_by_encoding[key[:-1]] = dataset
        validate_data_fingerprint(job, dataset.source_dataset.fingerprint)
        return dataset

    def get_member(self, job: Job, should_retain: bool = True) -> Member:
        """Return the job's untrained member. A caller that trains it must not retain it."""
        dataset = self[job]
        with self._lock:
            members = self._members[self.get_cache_key(job)]
            member = members.pop(job.run_directory, None)
        if member is None or member.spec.config is not job.config:
            member = Member(job.config, dataset)
        if should_retain:
            members[job.run_directory] = member
        return member

    def _evict_to_fit(self, required_bytes: int) -> None:
        # Data sets grow as their inputs are expanded. Summing thousands each time would be slow.
        count = len(self._datasets)
        if count < _SIZE_RECOUNT_INTERVAL or count % _SIZE_RECOUNT_INTERVAL == 0:
            self._cached_bytes = sum(dataset.nbytes for dataset in self._datasets.values())
        self._cached_bytes += required_bytes
        while self._cached_bytes > self._capacity_bytes and self._datasets:
            self._cached_bytes -= self._evict(next(iter(self._datasets))).nbytes

    def _evict(self, key: DatasetKey) -> EncodedDataset:
        self._members.pop(key, None)
        return self._datasets.pop(key)

    def _encode(self, job: Job, checkpoint: PretrainedCheckpoint | None) -> EncodedDataset:
        config, data, pretrained = job.config, job.config.data, None
        if checkpoint:
            network, has_log_link = checkpoint.network, config.trainer.has_log_link
            encoder = drop_targets_on_link_change(network.encoder, has_log_link)
            pretrained = replace(network, encoder=encoder)
        # Data sets that differ only in the model's input transform share their rows.
        if sibling := self._datasets_by_encoding.get(self.get_cache_key(job)[:-1]):
            return EncodedDataset(sibling.source_dataset, config.model, pretrained)
        source = self.read_source(job)
        if not checkpoint or not pretrained:
            return EncodedDataset(prepare_dataset(source, data, config.precision), config.model)
        dataset = prepare_dataset(source, data, config.precision, pretrained.encoder)
        pretrained.validate_inputs(dataset.encoder)
        checkpoint.validate_encoding(data, dataset.encoder)
        warning = checkpoint.get_leakage_warning(source, data, dataset)
        dataset = replace(dataset, pretraining_leak_warning=warning)
        return EncodedDataset(dataset, config.model, pretrained)

    def read_source(self, job: Job) -> DataSource:
        key, load = get_source_cache_key(job.config.data), self._source_factory
        if key not in self._sources:
            self._sources.clear()  # before the next is read
            self._sources[key] = load(job.config.data) if load else read_job_source(job)
        return self._sources[key]

    def evict_unused_datasets(self, jobs: Iterable[Job]) -> None:
        """Free the encoded rows that none of `jobs` trains on."""
        data_configs = {job.config.data for job in jobs}
        for key in [key for key in self._datasets if key[0] not in data_configs]:
            self._evict(key)

    def release_source(self) -> None:
        """Free the raw rows before training, unless more jobs are to come."""
        if not self._should_retain_source:
            self._sources.clear()
