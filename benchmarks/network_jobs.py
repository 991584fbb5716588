"""One job of `networks.py`, in the environment of either program. It prints its figures as JSON.

python network_jobs.py cesped|cryorient JOB ENTRY DEVICE [OUTPUT]
"""

import json
import statistics
import sys
import time
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Subset

program, job, entry, device, *output = sys.argv[1:]
entry = Path(entry)
if program == "cesped":
    from cesped.particlesDataset import ParticlesDataset
else:
    from cryorient.cesped import ParticlesDataset

PUBLISHED_IMAGES = {"image_size": 256, "image_size_factor_for_crop": 0.15}
# A CPU has neither the time nor the memory for the published batches of 128.
BATCH, STEPS, PREDICTED = (128, 12, 2048) if device == "cuda" else (8, 4, 64)


def dataset(**settings):
    return ParticlesDataset(entry.name, 0, str(entry.parent), **settings)


def clock():
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def load(workers=2, **settings):
    """Open a half, and go through it once."""
    start = clock()
    images = dataset(**settings)
    count, opened = len(images), clock()
    assert sum(len(batch[0]) for batch in DataLoader(images, 128, num_workers=workers)) == count
    return {"seconds to open": opened - start, "images/s": count / (clock() - opened)}


def items():
    """Some items at several settings, for comparison."""
    settings = [{}, PUBLISHED_IMAGES, {"ctf_correction": "none"}]
    settings += [{"apply_perImg_normalization": False, "image_size_factor_for_crop": 0}]
    sizes = [(size, crop) for size in (48, 96, 109, 224) for crop in (0.1, 0.15, 0.25, 0.5)]
    settings += [{"image_size": s, "image_size_factor_for_crop": c} for s, c in sizes]
    batches = [next(iter(DataLoader(dataset(**each), 16))) for each in settings]
    labels = torch.cat([part.flatten(1) for part in batches[0][2]], dim=1)
    np.savez(output[0], labels, *(batch[1].flatten(1) for batch in batches))
    return {}


def builder():
    """Import what the published network needs, and return a function that builds it."""
    if program == "cryorient":
        import timm  # noqa: F401

        from cryorient.poses.networks import Image2Sphere
        from cryorient.poses.networks.presets import PRESETS

        return lambda: Image2Sphere(PRESETS["published"].architecture, 256)
    import e3nn.nn  # noqa: F401
    from cesped.network.featureExtractors import ResNetImageEncoder
    from cesped.network.plModule import PlModel

    sizes = {"lmax": 8, "hp_order_projector": 3, "hp_order_s2": 3, "hp_order_so3": 4}
    return lambda: PlModel(256, ResNetImageEncoder("resnet152", False), "C1", **sizes).model


def network():
    """Training is timed from one optimiser step to the next, and prediction as a whole."""
    steps, build, start = [], builder(), clock()
    built = build()
    seconds = clock() - start
    register_optimizer_step_post_hook(lambda *_: steps.append(clock()))
    predict = trained_cryorient() if program == "cryorient" else trained_cesped(built)
    predict(BATCH)
    start = clock()
    predict(PREDICTED)
    return {
        "seconds to build": seconds,
        "predicted images/s": PREDICTED / (clock() - start),
        "trained images/s": BATCH / statistics.median(b - a for a, b in pairwise(steps)),
    }


def trained_cryorient():
    import cryorient

    particles = cryorient.read_particles(entry / "particles_0.star")
    options = {"preset": "published", "pretrained": False, "device": device, "batch_size": BATCH}
    options |= {"epochs": 1, "validation_share": 0.001, "symmetry": "C1"}
    estimator = cryorient.train(particles[: BATCH * STEPS + 4], method="image2sphere", **options)
    return lambda count: cryorient.predict(estimator, particles[:count])


def trained_cesped(built):
    """Its network and loss in a bare loop, with no augmentation, which favours it."""
    network, images = built.to(device), dataset(**PUBLISHED_IMAGES)
    workers = 8 if device == "cuda" else 0
    optimizer = torch.optim.RAdam(network.parameters(), 1e-3, weight_decay=1e-5)
    for batch in islice(DataLoader(images, BATCH, num_workers=workers), STEPS):
        given = (part.to(device) for part in (batch[1], batch[2][0], batch[2][2]))
        optimizer.zero_grad()
        network.forward_and_loss(*given)[0].backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()

    @torch.inference_mode()
    def predict(count):
        for batch in DataLoader(Subset(images, range(count)), BATCH, num_workers=workers):
            network.eval()(batch[1].to(device))[1].cpu()

    return predict


jobs = {
    "load": load,
    "load_256": lambda: load(**PUBLISHED_IMAGES),
    "load_alone": lambda: load(0),
    "items": items,
    "network": network,
}
print(json.dumps(jobs[job]()))
