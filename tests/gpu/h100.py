"""Compiles for an H100 on a machine that has the CUDA plugin and ptxas, but no GPU."""

import functools
import re

import jax
from jax.experimental import topologies

DEVICE_KIND = "NVIDIA H100 80GB HBM3"
MEMORY_BYTES = 84_978_434_048

_TARGET = f"""
platform_name: "CUDA"
device_description_str: "{DEVICE_KIND}"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: {MEMORY_BYTES}  memory_bandwidth: 3352320000000
}}
"""


@functools.cache
def mesh_of(hosts=1, chips=1):
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology=f"{hosts}x1x{chips}"
    )
    return jax.sharding.Mesh(topology.devices, ("expert",))


def compile_for_h100(function, *args, **jit_options):
    on_device = jax.NamedSharding(mesh_of(), jax.P())
    specs = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_device), args)
    with jax.sharding.use_abstract_mesh(mesh_of().abstract_mesh):
        return jax.jit(function, **jit_options).lower(*specs).compile()


def spilled_bytes(ptxas_log):
    """For each kernel in the log, the bytes of registers that ptxas moved to memory."""
    reports = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", ptxas_log)
    return [(kernel, int(size)) for kernel, size in reports]
