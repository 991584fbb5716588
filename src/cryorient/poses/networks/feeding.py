"""Batches of training examples, from memory where they fit and otherwise from the stacks."""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_convert

from cryorient.arrays import Array
from cryorient.compute.memory import available_bytes
from cryorient.compute.threads import use_threads
from cryorient.particles.preprocessing import Examples, ParticleImages
from cryorient.poses.networks.settings import Hardware

MEMORY_SHARE = 0.25


class Feed(Dataset[Examples]):
    """Some rows of a data set, which a `DataLoader` takes a whole batch at a time."""

    def __init__(self, images: ParticleImages, rows: Array, hardware: Hardware) -> None:
        self.images, self.rows, self.hardware = images, np.sort(rows), hardware
        needed = 4 * len(images) * images.grid.box**2 * hardware.devices
        self._held = images.read(self.rows) if needed < MEMORY_SHARE * available_bytes() else None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, numbers: Sequence[int]) -> Examples:
        if self._held is not None:
            return Examples(*(array[numbers] for array in self._held))
        with use_threads(1 if self.hardware.workers else None):
            return self.images.read(self.rows[numbers])

    def loader(self, batch_size: int, rank: int, seed: int | None) -> DataLoader[Examples]:
        """This process's share. With a seed it is shuffled each epoch, in full batches only."""
        shuffle, processes = seed is not None, self.hardware.devices * self.hardware.nodes
        workers = self.hardware.workers if self._held is None else 0
        return DataLoader(
            self,
            min(batch_size, max(len(self) // processes, 1)),
            sampler=DistributedSampler(self, processes, rank, shuffle, seed or 0),
            collate_fn=default_convert,
            drop_last=shuffle,
            num_workers=workers,
            pin_memory=self.hardware.device_type == "cuda",
        )
