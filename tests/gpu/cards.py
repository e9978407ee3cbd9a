"""Compiles for NVIDIA's cards on a machine that has the CUDA plugin and ptxas, but no GPU."""

import dataclasses
import functools
import re

import jax
from jax.experimental import topologies

# Before CUDA 12.3, XLA keeps conditionals and cuBLAS out of CUDA graphs.
_TARGET = """
platform_name: "CUDA"
device_description_str: "{kind}"
runtime_version {{ major: 13 }}
gpu_device_info {{
  driver_version: "13.0.0"  runtime_version: "13.0.0"
  cuda_compute_capability {{ major: {major} minor: 0 feature_extension: {features} }}
  core_count: {cores}  fpus_per_core: {fpus}  clock_rate_ghz: {ghz}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core}  l2_cache_size: {l2}
  device_memory_size: {memory}  memory_bandwidth: {bandwidth}
}}
"""


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str
    major: int
    cores: int
    fpus: int
    ghz: float
    shared: int
    l2: int
    memory: int
    bandwidth: int

    @functools.cache  # noqa: B019
    def mesh(self, hosts=1, chips=1):
        target = _TARGET.format(
            **vars(self),
            features="ACCELERATED_FEATURES" if self.major >= 9 else "NONE",
            shared_per_core=self.shared + 1024,
        )
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=target, topology=f"{hosts}x1x{chips}"
        )
        return jax.sharding.Mesh(topology.devices, ("expert",))

    def compile(self, function, *args, **jit_options):
        one = jax.NamedSharding(self.mesh(), jax.P())
        specs = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=one), args)
        with jax.sharding.use_abstract_mesh(self.mesh().abstract_mesh):
            return jax.jit(function, **jit_options).lower(*specs).compile()


A100 = Card("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 166_912, 40 << 20, 85 * 10**9, 2039 * 10**9)
H100 = Card(
    "NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 232_448, 50 << 20, 84_978_434_048, 3352 * 10**9
)
B200 = Card("NVIDIA B200", 10, 148, 128, 1.965, 232_448, 126 << 20, 191 * 10**9, 7672 * 10**9)
CARDS = {"A100": A100, "H100": H100, "B200": B200}


def spilled_bytes(ptxas_log):
    """For each kernel in the log, the bytes of registers that ptxas moved to memory."""
    reports = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", ptxas_log)
    return [(kernel, int(size)) for kernel, size in reports]
