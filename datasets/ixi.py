"""IXI as a TensorFlow Datasets builder, which does not need TensorFlow, and its cases."""

import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from srzoo.datasets import ixi_files
from srzoo.datasets.case import CaseData, Dataset, Split
from srzoo.datasets.splits import assign_splits
from srzoo.datasets.subject_inference import parse_ixi_id
from srzoo.datasets.tfds_builder import Builder, Example, Shards, download_archive
from srzoo.errors import SrzooError
from srzoo.geometry import Grid, Volume
from srzoo.operators import SCAN, Acquisition, Degradation, KSpace, degrade
from srzoo.parallel import get_core_count, map_threaded
from srzoo.progress import Progress, no_progress

log = logging.getLogger(__name__)

SCALES = (2, 3, 4)
STORED_DEGRADATIONS: tuple[Degradation, ...] = ("kspace", "bd", "td")
_CONFIG_NAME = "{contrast}_{degradation}_x{scale}"
"""The directory name of a prepared configuration."""


@dataclasses.dataclass(eq=False, kw_only=True)
class IxiConfig(tfds.core.BuilderConfig):
    """One prepared configuration, such as `pd_bd_x2`."""

    contrast: str
    degradation: Degradation
    scale: int


def split_subjects(subjects: Collection[str], seed: int = 0) -> dict[str, Split]:
    """Split `subjects` by `seed` in the paper's proportions: 500, 6 and 70 of 576."""
    validation_count, test_count = (max(1, round(len(subjects) * n / 576)) for n in (6, 70))
    return assign_splits(subjects, seed, validation_count, test_count)


def _get_ground_truth(example: Example) -> np.ndarray:
    return (example["high"] * np.float64(example["slope"]) + example["intercept"]).astype("f4")


class Ixi(Builder):
    """Central 240×240×96 crops of IXI's brain scans, each with its low-resolution image."""

    name = "ixi"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [  # noqa: RUF012
        IxiConfig(
            name=_CONFIG_NAME.format(contrast=contrast, degradation=degradation, scale=scale),
            contrast=contrast,
            degradation=degradation,
            scale=scale,
        )
        for contrast, degradation, scale in itertools.product(
            ixi_files.MD5, STORED_DEGRADATIONS, SCALES
        )
    ]

    def __init__(self, *, source: str | Path | None = None, **kwargs: Any) -> None:
        """Read from `source`, a local archive or directory, or else download IXI."""
        self._source = source and Path(source)
        super().__init__(**kwargs)

    def _info(self) -> tfds.core.DatasetInfo:
        # Any other encoding rounds float64 to float32, and stores int16 in eight bytes.
        make_tensor = partial(tfds.features.Tensor, encoding="bytes")
        (height, width, slice_count), scale = ixi_files.SHAPE, self.builder_config.scale
        features = {
            "subject": tfds.features.Text(),
            "high": make_tensor(shape=ixi_files.SHAPE, dtype=np.int16),
            "slope": make_tensor(shape=(), dtype=np.float64),
            "intercept": make_tensor(shape=(), dtype=np.float64),
            "low": make_tensor(
                shape=(height // scale, width // scale, slice_count), dtype=np.float32
            ),
            "affine": make_tensor(shape=(4, 4), dtype=np.float64),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="The true volume is high * slope + intercept, and the affine is its own.",
            features=tfds.features.FeaturesDict(features),
            homepage="https://brain-development.org/ixi-dataset/",
            license="CC BY-SA 3.0",
            metadata=tfds.core.MetadataDict(),
        )

    def _shard_iterators_per_split(self, dl_manager: tfds.download.DownloadManager) -> Shards:
        contrast = self.builder_config.contrast
        source = self._source or download_archive(
            ixi_files.URL.format(contrast=contrast.upper()),
            f"md5:{ixi_files.MD5[contrast]}",
            Path(dl_manager.download_dir),
            "pass it as --ixi-source",
            self._progress,
        )
        with ixi_files.open_members(source, contrast) as members:
            self.info.metadata.update(
                {"source": ixi_files.hash_listing(members), "subjects": list(members)}
            )

        def generate_examples(subjects: Sequence[str]) -> Iterator[Example | None]:
            with ixi_files.open_members(source, contrast) as members:
                files = ((members[subject].name, members[subject].read()) for subject in subjects)
                yield from map_threaded(self._make_example, files, min(get_core_count(), 8))

        return self._make_shards(split_subjects(members), generate_examples)

    def _make_example(self, file: tuple[str, bytes]) -> Example | None:
        if (example := ixi_files.read_central_crop(*file)) is None:
            log.warning("Skipped %s, which is smaller than 240×240×96.", file[0])
            return None
        scale, degradation = self.builder_config.scale, self.builder_config.degradation
        return example | {"low": degrade(_get_ground_truth(example), scale, degradation)}


def open_ixi(
    contrast: str,
    acquisition: Acquisition,
    source: Path | None = None,
    data_dir: Path | None = None,
    progress: Progress = no_progress,
) -> Dataset:
    """Return IXI's cases, after preparing their configuration if it does not exist.

    Args:
        contrast: `pd`, `t1` or `t2`.
        acquisition: Selects the configuration's degradation and scale.
        source: A local archive or unpacked directory. By default IXI is downloaded.
        data_dir: The root directory of prepared data. By default TFDS's.
        progress: Receives the download, preparation and indexing.
    """
    # Other degradations are simulated from the ground truths of the default configuration.
    stored = acquisition if acquisition.name in STORED_DEGRADATIONS else KSpace()
    config = _CONFIG_NAME.format(contrast=contrast, degradation=stored.name, scale=stored.scale)
    if config not in Ixi.builder_configs:
        raise SrzooError(f"--scale {stored.scale}: IXI is prepared at the scales {SCALES} only.")
    builder = Ixi(config=config, source=source, data_dir=data_dir, progress=progress)
    builder.prepare()
    if source:
        # TFDS would silently serve the data of the previous source.
        with ixi_files.open_members(source, contrast) as members:
            if ixi_files.hash_listing(members) != builder.get_metadata("source"):
                raise SrzooError(
                    f"{builder.data_dir} was prepared from other files than {source}. Delete it to "
                    "prepare it again, or choose another --data-dir."
                )

    def decode_example(example: Example) -> CaseData:
        volume = Volume(_get_ground_truth(example), Grid(example["high"].shape, example["affine"]))
        return CaseData(volume, example["low"] if stored is acquisition else None)

    return Dataset(
        f"ixi/{contrast}",
        assign_splits=partial(split_subjects, builder.get_metadata("subjects")),
        cases=[
            dataclasses.replace(case, ixi_id=parse_ixi_id(case.subject))
            for case in builder.load_cases(decode_example, SCAN)
        ],
    )
