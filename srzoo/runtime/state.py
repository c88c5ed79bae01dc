"""The process-wide runtime state, which all `NetworkRunner` instances share."""

import itertools
import threading
from collections import defaultdict
from typing import NamedTuple

import jax

from srzoo.models import Network


class ExecutableKey(NamedTuple):
    """Everything that an executable depends on. The values of the weights are arguments."""

    module: Network
    shape: tuple[int, ...]
    """The shape of the low-resolution batch."""
    is_padded: bool
    is_sharded: bool
    sharding: jax.sharding.Sharding
    """The placement of the weights."""


class Executable(NamedTuple):
    """A compiled `refine_batch`, and the temporary memory that one call of it needs."""

    run: jax.stages.Compiled
    scratch_bytes: int


class Runtime:
    """Executables and device state. They outlive a model, so new weights need no compilation."""

    def __init__(self) -> None:
        self.executables: dict[ExecutableKey, Executable] = {}
        self.compile_locks: dict[ExecutableKey, threading.Lock] = {}
        """One lock per executable, so that threads compile different ones concurrently."""
        self.exact_shapes: defaultdict[Network, set[tuple[int, int]]] = defaultdict(set)
        """The tile shapes that each module runs without padding."""
        self.validated_halos: set[Network] = set()
        """The modules that have passed `validate_halo`."""
        self.collective_lock = threading.Lock()
        """Held while a sharded executable runs: two with collective operations could deadlock."""
        self.cores_are_devices = False
        """Whether srzoo, and not the user, made each CPU core a JAX device."""
        self.transfer_indices = itertools.count()
        """Counts the volumes moved to an accelerator, for round-robin placement."""


RUNTIME = Runtime()
