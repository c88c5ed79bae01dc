"""The base of srzoo's TFDS builders: verified download, atomic preparation, and an index."""

import contextlib
import itertools
import json
import logging
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pooch
import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder

from srzoo.atomic_io import lock_directory, write_atomically
from srzoo.datasets.case import Case, CaseData, CaseMetadata, Split, UnusableCaseError
from srzoo.errors import SrzooError, summarise_error
from srzoo.operators import Preprocessing
from srzoo.parallel import get_core_count, map_threaded
from srzoo.progress import Progress, no_progress, track_progress

log = logging.getLogger(__name__)

Example = dict[str, Any]
Shards = dict[str, list[Callable[[], Iterator[tuple[str, Example]]]]]
"""For each split, one generator function of (key, example) for each file."""

SHARD_SIZE = 16
"""Examples per file. TFDS keeps all of a file's examples in memory while it writes them."""


_INDEX_FIELDS = ("shape", "pixel_size", "axis_description", "fingerprint")
"""The fields of `CaseMetadata` in the order in which `metadata.json` stores them."""


def _deserialize_metadata(stored: list[Any]) -> CaseMetadata:
    values: Iterator[Any] = (tuple(value) if isinstance(value, list) else value for value in stored)
    return CaseMetadata(**dict(zip(_INDEX_FIELDS, values, strict=True)))


class Builder(ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A builder that does not need TensorFlow. Each example has a `subject` feature.

    It writes shard by shard, because TFDS's shuffling builder imports TensorFlow above 1 GB.
    A subclass sets `name`, its directory, which TFDS would otherwise derive from the class name.
    """

    def __init__(self, *, progress: Progress = no_progress, **kwargs: Any) -> None:
        """Pass `kwargs` to TFDS. `progress` receives the download, preparation and indexing."""
        self._progress = progress
        try:
            super().__init__(**{**kwargs, "file_format": "array_record"})
        except Exception as error:  # TFDS parses dataset_info.json, and raises many error types.
            if not hasattr(self, "_data_dir"):
                raise
            raise self._make_read_error(summarise_error(error)) from error

    def download_and_prepare(self, **kwargs: Any) -> None:
        """Call TFDS's method with `kwargs`, by default without querying its cloud bucket."""
        kwargs.setdefault("download_config", tfds.download.DownloadConfig(try_download_gcs=False))
        super().download_and_prepare(**kwargs)

    def is_prepared(self) -> bool:
        """Return whether the data exists, without TFDS's warning about a missing directory."""
        return self.data_path.exists() and super().is_prepared()

    def _log_download_bytes(self) -> None:
        log.info("Preparing %s once, in %s.", self.name, self.data_dir)

    def _log_download_done(self) -> None:
        """Suppress TFDS's message on stdout."""

    def _make_shards(
        self,
        splits: Mapping[str, Split],
        generate_examples: Callable[[Sequence[str]], Iterator[Example | None]],
    ) -> Shards:
        """Return the shards of the subjects in `splits`.

        `generate_examples` yields an example for each subject, or None to skip it. TFDS writes the
        shards sequentially, so all of them consume a single pass over the source.
        """
        subjects = sorted(splits, key=lambda subject: (splits[subject], subject))
        examples = enumerate(zip(subjects, generate_examples(subjects), strict=True), start=1)

        def generate_shard(size: int) -> Iterator[tuple[str, Example]]:
            for done_count, (subject, example) in itertools.islice(examples, size):
                self._progress("Preparing", done_count, len(subjects))
                if example:
                    yield subject, {"subject": subject, **example}

        return {
            split: [
                partial(generate_shard, min(remaining, SHARD_SIZE))
                for remaining in range(count, 0, -SHARD_SIZE)
            ]
            for split, count in sorted(Counter(splits.values()).items())
        }

    def prepare(self) -> None:
        """Build the data unless it exists. A lock serialises concurrent processes."""
        if self.info.splits:
            return
        with lock_directory(
            Path(self.data_dir_root, self.name),
            partial(log.info, "Waiting for another process that is preparing %s.", self.name),
        ):
            if self.is_prepared():
                self.info.read_from_directory(self.data_dir)
                return
            self._clean_data_directory()
            try:
                self.download_and_prepare()
            except (OSError, RuntimeError) as error:  # A full disk is ArrayRecord's RuntimeError.
                raise SrzooError(
                    f"Could not prepare {self.data_dir}: {summarise_error(error)}."
                ) from error

    def _clean_data_directory(self) -> None:
        """Raise if there is newer or foreign data, and delete the files of a killed build."""
        for info_path in self.data_path.parent.glob("[0-9]*/dataset_info.json"):
            version = info_path.parent.name
            if tfds.core.Version.is_valid(version) and tfds.core.Version(version) > self.VERSION:
                raise SrzooError(
                    f"{info_path.parent} has format version {version}, and this srzoo reads "
                    f"{self.VERSION}. Upgrade srzoo, or choose another --data-dir."
                )
        if self.data_path.exists():
            raise self._make_read_error("it has no dataset_info.json")
        for incomplete_directory in self.data_path.parent.glob("incomplete.*"):
            shutil.rmtree(incomplete_directory, ignore_errors=True)

    def get_metadata(self, key: str) -> Any:
        """Return the value of `key` in `metadata.json`. Raise if it is missing."""
        if key not in self.info.metadata:
            raise self._make_read_error(f"its metadata.json has no {key}")
        return self.info.metadata[key]

    def load_cases(
        self, decode: Callable[[Example], CaseData], preprocessing: Preprocessing
    ) -> list[Case]:
        """Return the examples as cases that `decode` reads, with metadata for `preprocessing`."""
        lock = threading.Lock()  # An ArrayRecord reader is not thread-safe.

        def read_example(data_source: Any, index: int) -> Example:
            with self._wrap_read_errors(), lock:
                return dict(data_source[index])

        def make_index_entry(position: tuple[Any, int]) -> tuple[str, list[Any] | None]:
            example, metadata = read_example(*position), None
            with contextlib.suppress(UnusableCaseError):
                metadata = decode(example).compute_metadata(preprocessing)
            stored = None if metadata is None else [getattr(metadata, f) for f in _INDEX_FIELDS]
            return example["subject"].decode(), stored

        with self._wrap_read_errors():
            names = sorted(name for name, split in self.info.splits.items() if split.num_examples)
            positions = [
                (data_source, index)
                for data_source in map(self.as_data_source, names)
                for index in range(len(data_source))
            ]
        # The saved index spares every later process a pass over all examples.
        if (key := f"{preprocessing.name}_index") not in self.info.metadata:
            entries = map_threaded(make_index_entry, positions, min(get_core_count(), 8))
            self.info.metadata[key] = list(
                track_progress(entries, "Indexing", len(positions), self._progress)
            )
            with contextlib.suppress(SrzooError):  # A read-only directory is indexed every time.
                write_atomically(
                    Path(self.data_dir, "metadata.json"), json.dumps(self.info.metadata)
                )
        cases = [
            Case(
                subject,
                subject,
                partial(lambda position: decode(read_example(*position)), position),
                cached_metadata=metadata and _deserialize_metadata(metadata),
            )
            for (subject, metadata), position in zip(
                self.info.metadata[key], positions, strict=True
            )
        ]
        return sorted(cases, key=lambda case: case.name)

    @contextlib.contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            raise self._make_read_error(summarise_error(error)) from error

    def _make_read_error(self, reason: str) -> SrzooError:
        return SrzooError(
            f"{self._data_dir} is damaged, or not what srzoo prepares as version {self.VERSION}: "
            f"{reason}. Delete it to prepare it again, or choose another --data-dir."
        )


MEGABYTE = 10**6


@dataclass
class _PoochProgress:
    """An adapter from pooch's progress bar interface, which counts bytes, to a `Progress`."""

    progress: Progress
    total: int = 0
    done: int = 0

    def update(self, byte_count: int) -> None:
        self.done = min(self.done + byte_count, self.total)
        self.progress("Downloading", self.done // MEGABYTE, self.total // MEGABYTE, "MB")

    def reset(self) -> None:
        """Do nothing: pooch calls this only before `update(total)`, which saturates anyway."""

    def close(self) -> None:
        """Do nothing: the caller owns `progress`."""


def download_archive(
    url: str, checksum: str, directory: Path, hint: str, progress: Progress
) -> Path:
    """Download `url` into `directory` unless it is there, and return the file's path.

    TFDS's downloader supports only SHA-256, and continues in a thread after Ctrl-C.

    Args:
        url: The archive's address.
        checksum: The algorithm and the digest, as in `md5:88ec...`.
        directory: The output directory.
        hint: What to do with a manually downloaded archive, for the error message.
        progress: Receives the downloaded megabytes.
    """
    path, (algorithm, _, digest) = directory / url.rpartition("/")[2], checksum.partition(":")
    if path.exists() and pooch.file_hash(str(path), algorithm) == digest:
        return path
    log.info("Downloading %s to %s.", url, directory)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(_PoochProgress(progress), chunk_size=MEGABYTE, timeout=120)
    # The name is fixed, so that the partial download of a killed process is deleted here.
    staging_directory = directory / f".{path.stem}"
    try:
        shutil.rmtree(staging_directory, ignore_errors=True)
        return Path(
            pooch.retrieve(url, checksum, path.name, staging_directory, downloader=downloader)
        ).rename(path)
    except OSError as error:
        raise SrzooError(
            f"Could not download {url}: {error}. Try again, or download it manually and {hint}."
        ) from error
    except ValueError as error:
        raise SrzooError(f"The download of {url} has the wrong checksum. Try again.") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
