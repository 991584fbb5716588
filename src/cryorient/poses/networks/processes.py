"""Who starts the processes of a training run: a launcher such as `srun`, or the run itself."""

import os

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.lsf import LSFEnvironment
from lightning.fabric.plugins.environments.mpi import MPIEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from cryorient.errors import InputError
from cryorient.poses.networks.settings import Hardware


def process_environment(hardware: Hardware) -> ClusterEnvironment:
    """One in which there are exactly `devices` processes on each of `nodes`, or an InputError.

    Left to itself, Lightning takes any Slurm job to have started them all, however many it has,
    and the images of those that are missing would never be seen.
    """
    devices, nodes = hardware.devices, hardware.nodes
    if devices * nodes == 1:
        return LightningEnvironment()
    refusal = InputError(
        f"the launcher did not start {devices} processes on each of {nodes} machines; use "
        f"`srun --nodes {nodes} --ntasks-per-node {devices}` or "
        f"`torchrun --nnodes {nodes} --nproc-per-node {devices}`, or change --devices and --nodes"
    )
    if (launcher := _launcher()) is None:
        if nodes > 1 and not {"NODE_RANK", "GROUP_RANK"} & os.environ.keys():
            raise refusal
        return LightningEnvironment()
    try:
        environment = launcher()
        environment.validate_settings(devices, nodes)
    except (RuntimeError, ValueError) as error:
        raise refusal from error
    if environment.world_size() != devices * nodes:
        raise refusal
    return environment


def _launcher() -> type[ClusterEnvironment] | None:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment
    # Only `srun` sets this. A batch script is one process, whatever its SLURM_NTASKS.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "NODE_RANK" not in os.environ:
        return SLURMEnvironment
    return next((kind for kind in (LSFEnvironment, MPIEnvironment) if kind.detect()), None)
