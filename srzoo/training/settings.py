"""A training run's settings and their TOML file. No JAX is imported, so that `--help` is fast."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from srzoo.datasets.options import DataOptions
from srzoo.errors import SrzooError
from srzoo.settings import format_flag


@dataclass(frozen=True, kw_only=True)
class TrainSettings(DataOptions):
    """Train a model. Repeating the command resumes the run.

    Any field of the model is a flag too, as in --blocks 2. `srzoo list` shows them.
    --plugin FILE.py registers your own models, losses and degradations first.
    """

    settings: Path | None = None
    """A TOML file of these flags, such as a run's settings.toml. Flags override it."""
    model: str | None = None
    """An architecture from `srzoo list`. By default that of --init, or csn-small."""
    data: tuple[str, ...] = ("synthetic",)
    """One or more of: synthetic, ixi/pd, ixi/t1, ixi/t2, div2k, a directory of scans or photos."""
    data_weights: tuple[float, ...] = ()
    """Each dataset's relative weight in a batch. By default they are equal."""
    workdir: Path | None = None
    """The run's directory. By default runs/MODEL-DEGRADATION-xSCALE, or runs/MODEL-slices."""
    init: str | None = None
    """A run, weights file or pretrained name to fine-tune."""
    recipe: Literal["paper", "fast", "gan"] | None = None
    """By default paper for a published model, and fast for the others. gan is adversarial."""
    vgg: Path | None = None
    """VGG-16's weights for --recipe gan. By default they are downloaded."""
    steps: int | None = None
    """Overrides the recipe. The learning-rate schedule scales with it."""
    batch_size: int | None = None
    """Overrides the recipe. It counts the patches of all devices together."""
    patch_size: int | None = None
    """Overrides the recipe. In low-resolution pixels; for slices, in pairs of output voxels."""
    learning_rate: float | None = None
    """Overrides the recipe's peak learning rate."""
    loss: str | None = None
    """Overrides the recipe: l1, l2, a plugin's, or rms, each patch's root mean squared error."""
    freeze: tuple[str, ...] = ()
    """The layers that keep the weights of --init, each by the start of its name."""
    noisy_share: float = 0.0
    """The fraction of the slices whose input gets Rician noise, for robustness to noise."""
    precision: Literal["float32", "bfloat16"] | None = None
    """By default bfloat16 with float32 weights on a GPU that has it, and otherwise float32."""
    seed: int = 0
    """The random seed of the initial weights, the patches and their augmentation."""
    split_seed: int = 0
    """The random seed of the split into training, validation and test subjects."""
    pool_gb: float | None = None
    """GB of data on a device; more streams in shards. By default 1/8 of its memory, up to 4."""
    validate_every: int | None = None
    """The steps between validations. By default a tenth of --steps, between 500 and 10,000."""
    checkpoint_every: int | None = None
    """The steps between checkpoints. It also saves at validations, every 10 minutes and on exit."""
    log_every: int | None = None
    """The steps between log lines, at most 100. By default up to a twentieth of --steps."""
    coordinator: str | None = None
    """For a run on several hosts: the HOST:PORT at which process 0 listens for the others."""
    processes: int = 1
    """The number of processes in the run, usually one for each host."""
    process_id: int = 0
    """The index of this process, from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = ("steps", "batch_size", "patch_size", "processes")
        host, _, port = (self.coordinator or "").rpartition(":")
        # Each entry has the flags, a predicate on each one's value, and what the predicate expects.
        requirements: list[tuple[list[str], Any, str]] = [
            (
                [*counts, "validate_every", "checkpoint_every", "log_every"],
                lambda count: count is None or (count > 0 and count % 1 == 0),
                "a positive count",
            ),
            (
                ["learning_rate", "pool_gb"],
                lambda value: value is None or 0 < value < math.inf,
                "a positive number",
            ),
            (["log_every"], lambda steps: (steps or 0) <= 100, "at most 100"),
            (["seed"], lambda seed: 0 <= seed < 2**31, "from 0 to 2^31 - 1"),
            (["noisy_share"], lambda fraction: 0 <= fraction <= 1, "from 0 to 1"),
            (["data"], len, "at least one dataset"),
            (
                ["data_weights"],
                lambda weights: (
                    len(weights) in (0, len(self.data))
                    and all(0 < weight < math.inf for weight in weights)
                ),
                "one positive number for each --data",
            ),
            (
                ["process_id"],
                lambda index: 0 <= index < self.processes,
                "from 0 to --processes - 1",
            ),
            (
                ["coordinator"] if self.coordinator or self.processes > 1 else [],
                lambda _: host and port.isdecimal() and 0 < int(port) < 2**16,
                "process 0's HOST:PORT",
            ),
        ]
        for names, is_valid, expected in requirements:
            for name in names:
                if not is_valid(value := getattr(self, name)):
                    raise SrzooError(f"{format_flag(name)} must be {expected}, not {value}.")


class Intervals(NamedTuple):
    """The resolved intervals of a run, in steps, under the names of their flags."""

    log_every: int
    validate_every: int
    checkpoint_every: int
    steps: int
    """The run's last step, at which all three are due."""

    @classmethod
    def from_settings(cls, settings: TrainSettings, steps: int) -> Intervals:
        """Return the intervals in `settings`, or their defaults for a run of `steps` steps."""
        log_every = settings.log_every or next((n for n in (100, 50, 10) if 20 * n <= steps), 1)
        validate_every = settings.validate_every or min(max(steps // 1000 * 100, 500), 10_000)
        return cls(log_every, validate_every, settings.checkpoint_every or validate_every, steps)
