"""Who this process is among a job's, from the flags or from what Slurm or MPI has set."""

import contextlib
import ipaddress
import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from autotune.devices.target import tpu_present
from autotune.errors import AutotuneError, whole_number

# The variables that hold the rank, the number of processes, and the rank on this host. MPI may run inside Slurm.
_RANKS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
_HOW = "start it with srun or mpirun, or give --coordinator HOST:PORT, --process-id and --process-count"


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _shares_its_host() -> bool:
    if count := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS"):
        return count != "1"
    return os.environ.get("SLURM_NTASKS") != os.environ.get("SLURM_STEP_NUM_NODES")


def _launchers_coordinator() -> str:
    """JAX derives it from the job's first node and its id. It is asked only of a launcher that is there."""
    from jax._src import clusters

    under_mpi = any(rank in os.environ for rank, _, _ in _RANKS[:2])
    for launcher, applies in (
        (clusters.OmpiCluster, under_mpi),
        (clusters.SlurmCluster, "SLURM_STEP_NODELIST" in os.environ),
        (clusters.Mpi4pyCluster, under_mpi and find_spec("mpi4py")),
    ):
        if applies and launcher.is_env_present():
            with contextlib.suppress(RuntimeError):  # Open MPI 5 tells it only through mpi4py.
                return launcher.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))
    raise AutotuneError(
        "The launcher does not say where the first process is; add --coordinator HOST:PORT, or install mpi4py."
    )


@dataclass(frozen=True)
class Launch:
    coordinator: str | None = None
    process_id: int | None = None
    process_count: int | None = None

    def arguments(self) -> dict[str, Any]:
        """Of `jax.distributed.initialize`. Its own detection may ask a cloud's metadata, and so is left to TPUs."""
        number, count, own_cards = self.process_id, self.process_count, None
        if (number is None) != (count is None):
            raise AutotuneError("--process-id and --process-count go together; give both.")
        if number is None:
            if not (names := next((each for each in _RANKS if each[0] in os.environ and each[1] in os.environ), None)):
                if tpu_present() and not self.coordinator:
                    return {}
                raise AutotuneError(f"--distributed finds no launcher; {_HOW}.")
            number, count = int(os.environ[names[0]]), int(os.environ[names[1]])
            # A process alone on its host takes every card, as does one that has been given its own.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            if _shares_its_host() and names[2] in os.environ and (visible is None or "," in visible):
                own_cards = None if "JAX_LOCAL_DEVICE_IDS" in os.environ else [int(os.environ[names[2]])]
        elif not self.coordinator:
            raise AutotuneError("--process-id needs --coordinator HOST:PORT, where process 0 can be reached.")
        count = whole_number("--process-count", count)
        address = self.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS") or _launchers_coordinator()
        host, _, port = address.rpartition(":")
        if not (host and port.isdigit() and 0 < int(port) < 2**16):
            raise AutotuneError(f"--coordinator {address} is not HOST:PORT; write it like node1:8476.")
        return {
            "coordinator_address": address,
            "coordinator_bind_address": address if _is_loopback(host) else None,
            "num_processes": count,
            "process_id": whole_number("--process-id", number, 0, count - 1),
            "local_device_ids": own_cards,
            "cluster_detection_method": "deactivate",
        }
