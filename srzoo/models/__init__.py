"""One module per architecture, and the registry that maps names to them."""

from srzoo.models.baselines import BASELINES
from srzoo.models.network import (
    BATCH_AXIS,
    STAGES_COLLECTION,
    STATE_KEY,
    Network,
    to_params,
    to_variables,
)
from srzoo.models.tracing import (
    Cost,
    Params,
    compute_cost,
    get_parameter_shapes,
    iterate_equations,
    make_dummy_inputs,
    trace_initialisation,
    trace_network,
    validate_params,
)

__all__ = [
    "BASELINES",
    "BATCH_AXIS",
    "STAGES_COLLECTION",
    "STATE_KEY",
    "Cost",
    "Network",
    "Params",
    "compute_cost",
    "get_parameter_shapes",
    "iterate_equations",
    "make_dummy_inputs",
    "to_params",
    "to_variables",
    "trace_initialisation",
    "trace_network",
    "validate_params",
]
