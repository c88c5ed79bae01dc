"""The flags of an evaluation. This module imports no JAX, so that `--help` is fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from srzoo.datasets.case import Split
from srzoo.datasets.options import DataOptions
from srzoo.errors import SrzooError
from srzoo.inference.options import Ensemble


@dataclass(frozen=True, kw_only=True)
class EvalSettings(DataOptions):
    """Score checkpoints and the baselines on the same cases."""

    checkpoint: tuple[str, ...] = ()
    """Any number of run directories, weights files and pretrained names, or nlm."""
    outputs: tuple[str, ...] = ()
    """Other tools' predictions, each as DIRECTORY or NAME=DIRECTORY, named as the ground truth."""
    data: str = "sample"
    """sample, synthetic, ixi/pd, ixi/t1, ixi/t2, div2k, or a ground-truth directory or file."""
    out: Path | None = None
    """The directory for the tables, figures and report. By default results/1, 2, ..."""
    split: Literal[Split, "all"] | None = None
    """By default the test split, if the data has one or was trained on, and otherwise all."""
    split_seed: int | None = None
    """By default that of the checkpoint that was trained on this data."""
    step: Literal["best", "latest"] = "best"
    """Which checkpoint of a run to score."""
    foreground: bool = False
    """Score inside the head only."""
    masks: Path | None = None
    """Score inside your masks only: a directory of files whose names start as the images' do."""
    merge_seeds: bool = False
    """Give runs that differ only in --seed one row, with their standard deviation."""
    predictions: bool = False
    """Also write each model's prediction for each case, in the directory predictions/."""
    case: str | None = None
    """A substring of the name of the case that the comparison shows. By default the first case."""
    ensemble: Ensemble | None = None
    """Average over the eight flips and rotations (+), and for a photo model inversion too (++)."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The compute type on a GPU. A CPU always uses float32, which is faster there."""
    overwrite: bool = False
    """Replace the results of another evaluation in --out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.masks and self.foreground:
            raise SrzooError("--masks and --foreground both set the region to score. Give one.")
