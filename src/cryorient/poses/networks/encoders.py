"""Image encoders: (n, 1, box, box) to a feature map (n, channels, side, side)."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from cryorient.errors import InputError

PLAIN = "plain"
PLAIN_STAGES = ((32, 1), (64, 1), (128, 2))  # channels, and layers after the one that halves


class PlainEncoder(nn.Sequential):
    """A few convolutions, small enough to train on a CPU. The side shrinks eightfold."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for (before, _), (channels, more) in pairwise(((1, 0), *PLAIN_STAGES)):
            convolutions = [nn.Conv2d(before, channels, 4, stride=2, padding=1, bias=False)]
            convolutions += [
                nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(more)
            ]
            for convolution in convolutions:
                layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        super().__init__(*layers)
        self.channels = PLAIN_STAGES[-1][0]


class TimmEncoder(nn.Module):
    """The last feature map of one of timm's models."""

    def __init__(self, name: str, box: int, pretrained: bool) -> None:
        import timm  # slow to import

        super().__init__()
        # Only timm's own names: others would let a model file choose an address to load from.
        if ":" in name or not timm.is_model(name):
            raise InputError(f"--encoder must be {PLAIN!r} or one of timm's models, not {name!r}")
        options: dict[str, Any] = {"in_chans": 1, "features_only": True, "out_indices": (-1,)}
        try:
            if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
                options["img_size"] = box
            self.model: Any = timm.create_model(name, pretrained, **options)
        except Exception as error:  # timm and the hub's client raise many kinds
            remedy = "; --no-pretrained needs no download" if pretrained else ""
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise InputError(f"timm cannot build {name} for {box} px: {cause}{remedy}") from error
        self.channels = self.model.feature_info.channels()[-1]
        self._channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> Tensor:
        features = self.model(images)[-1]
        return features.permute(0, 3, 1, 2) if self._channels_last else features


def build_encoder(name: str, box: int, pretrained: bool) -> PlainEncoder | TimmEncoder:
    if name != PLAIN:
        return TimmEncoder(name, box, pretrained)
    if pretrained:
        raise InputError(f"the {PLAIN} encoder has no pretrained weights; name one of timm's")
    return PlainEncoder()
