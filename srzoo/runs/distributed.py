"""The devices of a run, and the coordination of its processes on several hosts.

Each process holds the whole state and takes the same steps. Only the primary process, number 0,
writes files. With a single process, the collective functions here communicate nothing.
"""

import atexit
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from srzoo.errors import SrzooError, summarise_error
from srzoo.models import BATCH_AXIS
from srzoo.settings import format_flag

MESSAGE_BYTES = 8192
"""The fixed size of each process's JSON in `gather_values`."""


class HostFailureError(SrzooError):
    """Another process has died, so no collective operation can complete."""


def initialize(coordinator: str | None, process_count: int, process_id: int) -> None:
    """Join `process_count` processes at `coordinator` (HOST:PORT), if set, as `process_id`.

    Call it before JAX computes anything.
    """
    if coordinator and not jax.distributed.is_initialized():
        # JAX's preemption service would install its own SIGTERM handler.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                coordinator,
                process_count,
                process_id,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator,
            )
        except RuntimeError as error:
            raise SrzooError(
                f"Could not join --coordinator {coordinator}: {summarise_error(error)}."
            ) from error
    # This also connects the processes before any can fall behind: see `open_connections`.
    if len(set(counts := gather_values(jax.local_device_count()))) > 1:
        raise SrzooError(f"All processes need the same number of devices; they have {counts}.")


def make_replicated_sharding(batch_size: int) -> NamedSharding:
    """Return a replicated sharding over the fewest devices that are fastest for `batch_size`.

    Of 12 devices, 8 take a batch of 16: two patches each, as some of the 12 would also have to.
    """
    patches_per_device = math.ceil(batch_size / jax.device_count())
    devices_per_host = math.ceil(batch_size / patches_per_device / jax.process_count())
    devices = [jax.local_devices(index)[:devices_per_host] for index in range(jax.process_count())]
    return NamedSharding(Mesh(np.ravel(devices), BATCH_AXIS), PartitionSpec())


def replicate[Tree](tree: Tree, sharding: NamedSharding) -> Tree:
    """Copy `tree` to `sharding`. `jax.device_put` would send it between hosts to compare it."""
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, lambda _: x), tree
    )


def open_connections(sharding: NamedSharding) -> None:
    """Connect the devices of `sharding` now, while the processes are synchronised.

    CPUs time out after 30 s of waiting for a peer, which may need longer to compile or to read.
    """
    if jax.process_count() > 1:
        all_reduce = jax.shard_map(
            lambda x: jax.lax.psum(x, sharding.mesh.axis_names),
            mesh=sharding.mesh,
            in_specs=sharding.spec,
            out_specs=sharding.spec,
            check_vma=False,
        )
        with detect_host_failure():
            jax.jit(all_reduce)(np.float32(0)).block_until_ready()


def is_primary_process() -> bool:
    return jax.process_index() == 0


def gather_values(value: Any) -> list[Any]:
    """Return every process's `value`, by process id. Its JSON must fit in `MESSAGE_BYTES`."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(MESSAGE_BYTES), np.uint8)
    with detect_host_failure():
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def broadcast_from_primary[Tree](tree: Tree) -> Tree:
    """Return the primary process's `tree` of arrays."""
    with detect_host_failure():
        return multihost_utils.broadcast_one_to_all(tree)


def require_agreement(flags: dict[str, Any]) -> None:
    """Raise `SrzooError` on every process unless all have the same `flags`."""
    expected, *others = gather_values(flags)
    for process_id, actual in enumerate(others, start=1):
        for name in (name for name in expected if actual.get(name) != expected[name]):
            raise SrzooError(
                f"Process {process_id} has another {format_flag(name)} than process 0. Give all "
                "processes the same flags and files, except for --process-id."
            )


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """End the block with a barrier, and raise any process's error or interrupt on all of them."""
    local_error: SrzooError | KeyboardInterrupt | None = None
    with detect_host_failure():
        try:
            yield
        except HostFailureError:
            raise
        except (SrzooError, KeyboardInterrupt) as error:
            local_error = error
    messages = gather_values(local_error and str(local_error)[: MESSAGE_BYTES // 16])
    if local_error:
        raise local_error
    for index, message in enumerate(messages):
        if message is not None:  # An interrupt has an empty message.
            raise (
                SrzooError(f"Process {index} stopped. {message}") if message else KeyboardInterrupt
            )


@contextmanager
def detect_host_failure() -> Iterator[None]:
    """Raise `HostFailureError` if a collective operation in the block fails."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Gloo raises either.
        if jax.process_count() == 1:
            raise
        atexit.register(os._exit, 1)  # At exit, JAX would wait for the dead process and abort.
        raise HostFailureError(
            f"A collective operation across the hosts failed: {summarise_error(error)}. If a "
            "process has died, restart all processes to resume."
        ) from error
