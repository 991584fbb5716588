"""The state of a training run: its best epoch so far, and the file that it resumes from."""

import logging
import math
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import CheckpointIO

from cryorient.errors import InputError
from cryorient.io.outputs import staged

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
VALIDATION_ERROR = "validation_wmane_degrees"


class Epochs(Checkpoint):
    """After each epoch: keep the best weights, decide whether to stop, and save the run.

    Attributes:
        errors_degrees: the validation wMAnE of each epoch so far.
        best_weights: those of the epoch with the least.
    """

    def __init__(self, most: int, patience: int, path: Path | None, fingerprint: str) -> None:
        self.most, self.patience, self.path, self.fingerprint = most, patience, path, fingerprint
        self.errors_degrees: list[float] = []
        self.best_weights: dict[str, torch.Tensor] = {}

    @property
    def since_best(self) -> int:
        return len(self.errors_degrees) - 1 - self.errors_degrees.index(min(self.errors_degrees))

    @property
    def finished(self) -> bool:
        done = len(self.errors_degrees)
        return done >= self.most or (done > 0 and self.since_best >= self.patience)

    def resume(self) -> bool:
        """Take up the saved run, if there is one."""
        if self.path is None or not self.path.exists():
            return False
        self.load_state_dict(SafeFiles().load_checkpoint(self.path)["callbacks"][self.state_key])
        log.info("%s: resuming after epoch %d", self.path, len(self.errors_degrees))
        return True

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        error = float(trainer.callback_metrics[VALIDATION_ERROR])
        if not math.isfinite(error):
            raise InputError("training diverged; use a lower --learning-rate")
        self.errors_degrees.append(error)
        if self.since_best == 0:
            weights = task.get_submodule("network").state_dict()
            self.best_weights = {k: value.to("cpu", copy=True) for k, value in weights.items()}
        if trainer.is_global_zero:
            epoch = len(self.errors_degrees)
            log.info("Epoch %d of %d: validation wMAnE %.2f°", epoch, self.most, error)
        trainer.should_stop = self.finished
        if self.path is not None:
            trainer.save_checkpoint(self.path, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {
            "fingerprint": self.fingerprint,
            "errors_degrees": self.errors_degrees,
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self.fingerprint:
            raise InputError(
                f"{self.path}: is from a run with other particles or settings; "
                "repeat that run's options to resume it, or delete the file"
            )
        self.errors_degrees, self.best_weights = state["errors_degrees"], state["best_weights"]


class SafeFiles(CheckpointIO):
    """Checkpoints that are replaced whole, and whose loading runs no code.

    PyTorch stores a CRC of each part of its archive, but does not check them when it loads.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        with staged([path], overwrite=True) as (draft,), draft.open("wb") as file:
            torch.save({**checkpoint, "cryorient_format_version": CHECKPOINT_VERSION}, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        with Path(path).open("rb") as file:
            try:
                if part := zipfile.ZipFile(file).testzip():
                    raise zipfile.BadZipFile(f"{part} fails its CRC")
                file.seek(0)
                checkpoint = torch.load(file, "cpu", weights_only=True)
                version = checkpoint["cryorient_format_version"]
            except Exception as error:  # PyTorch raises many kinds
                cause = "is not a checkpoint, or is damaged; delete it"
                raise InputError(f"{path}: {cause}") from error
        if version != CHECKPOINT_VERSION:
            raise InputError(f"{path}: has format version {version}, which needs a newer cryorient")
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
