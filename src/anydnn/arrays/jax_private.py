"""Every interface of JAX's that anydnn uses and JAX does not promise to keep."""

from typing import Any

import jax

from anydnn.errors import LibraryError

TESTED = "0.10.2 and 0.11.2"

try:
    from jax._src.core import auto_insert_reshard, trace_state_clean
    from jax._src.custom_partitioning_sharding_rule import (
        sdy_sharding_rule_to_mlir,
        str_to_sdy_sharding_rule,
    )
    from jax._src.dispatch import simple_impl
    from jax._src.interpreters.mlir import aval_to_ir_type
    from jax._src.sharding_impls import ShardingContext, SPMDAxisContext
    from jax._src.xla_bridge import backends_are_initialized
    from jax.extend.core import Primitive, get_opaque_trace_state
    from jax.interpreters.ad import (
        Zero,
        instantiate_zeros,
        is_undefined_primal,
        primitive_jvps,
        primitive_transposes,
    )
    from jax.interpreters.batching import primitive_batchers
    from jax.interpreters.mlir import ir_attribute, lower_fun, register_lowering
except ImportError as error:
    raise LibraryError(
        f"anydnn cannot work inside the transformations of JAX {jax.__version__} ({error}). "
        f"It is tested with JAX {TESTED}"
    ) from None

__all__ = [
    "Primitive",
    "Zero",
    "backends_are_initialized",
    "get_opaque_trace_state",
    "instantiate_zeros",
    "is_undefined_primal",
    "lower_fun",
    "primitive_batchers",
    "primitive_jvps",
    "primitive_transposes",
    "register_lowering",
    "simple_impl",
]


def is_transforming() -> bool:
    """Whether any of JAX's transformations is running."""
    return not trace_state_clean()


def is_staging() -> bool:
    """Whether the Python that is running now will be replaced by a compiled program."""
    return is_transforming() and isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def varying_alike(arrays: Any) -> list[Any]:
    """Inside ``shard_map``, each marked as varying over every mesh axis that any of them does."""
    return list(auto_insert_reshard(*arrays))


def zero_tangent(array: Any) -> Any:
    return Zero(jax.typeof(array).to_tangent_aval())


def device_count(context: Any) -> int:
    """Of the program that a lowering rule is adding to."""
    axes = context.module_context.axis_context
    return int(axes.mesh.size) if isinstance(axes, SPMDAxisContext) else partitions(context)


def partitions(context: Any) -> int:
    """The devices over which XLA may divide an operation. Inside ``shard_map`` it is 1."""
    axes = context.module_context.axis_context
    return int(axes.num_devices) if isinstance(axes, ShardingContext) else 1


def partitioned_by_rows(context: Any) -> dict[str, Any]:
    """The attributes that let XLA divide a custom call on matrices by their rows."""
    attributes = {"mhlo.frontend_attributes": ir_attribute({"num_batch_dims": "1"})}
    if jax.config.jax_use_shardy_partitioner:
        sides = {"a": context.avals_in, "b": context.avals_out}
        columns = [[f"{side}{i}" for i in range(len(avals))] for side, avals in sides.items()]
        text = " -> ".join(", ".join(f"row {name}" for name in names) for names in columns)
        whole = tuple(name for names in columns for name in names)
        rule = str_to_sdy_sharding_rule(text, need_replication_factors=whole)
        types = [[aval_to_ir_type(context.module_context, a) for a in s] for s in sides.values()]
        attributes["sdy.sharding_rule"] = sdy_sharding_rule_to_mlir(rule, *types)
    return attributes
