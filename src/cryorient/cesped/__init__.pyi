from .dataset import ParticlesDataset as ParticlesDataset
