"""Checkpoints: float16 weights and their model card in one safetensors file.

Reading a card does not import torch, so a twin can identify its models without loading them.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from twin.core.atomic_write import write_atomically
from twin.core.errors import InputError
from twin.core.protocols import ModelInfo

if TYPE_CHECKING:
    from torch import nn

BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
CARD_METADATA_KEY = "twin.card"

Architecture = Literal["pgsmt", "segmamba"]


class ModelCard(BaseModel):
    """A network's configuration and training provenance.

    Attributes:
        architecture: The network family.
        preset: The name of the configuration.
        config: The hyperparameters that construct the network.
        trained_on: A description of the training data.
        credit: The attribution that the training data requires.
        recipe: The training configuration.
        horizon_days: The minimum and maximum visit interval in the training data.
        training_scans: The digests of the training scans.
        knows_cavities: Whether the training labels included the cavity class.
    """

    model_config = ConfigDict(frozen=True)

    architecture: Architecture
    preset: str
    config: dict[str, Any]
    trained_on: str
    credit: str = ""
    recipe: dict[str, Any] = {}
    horizon_days: tuple[int, int] | None = None
    training_scans: tuple[str, ...] = ()
    # Not inherited: fine-tuning on labels without cavities trains a network to omit them.
    knows_cavities: bool = True

    def merge_parent_card(self, parent: ModelCard) -> ModelCard:
        """Return this card extended by the provenance of `parent`, from which it was fine-tuned."""
        horizon_bounds = (*(self.horizon_days or ()), *(parent.horizon_days or ()))
        return self.model_copy(
            update={
                "trained_on": f"{self.trained_on}; before that, {parent.trained_on}",
                "credit": f"{self.credit} {parent.credit}".strip(),
                "horizon_days": (min(horizon_bounds), max(horizon_bounds))
                if horizon_bounds
                else None,
                "training_scans": tuple(sorted({*self.training_scans, *parent.training_scans})),
            }
        )


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file, whose card and weights are read on demand."""

    path: Path

    @classmethod
    def from_path_or_default(
        cls, architecture: Architecture, path: str | Path | None
    ) -> Checkpoint:
        """Return the checkpoint at `path`, or the bundled compact weights if `path` is None.

        Raises:
            InputError: If the file is missing or unreadable, or has another `architecture`.
        """
        checkpoint = cls(
            Path(path or BUNDLED_WEIGHTS_DIRECTORY / f"{architecture}-compact.safetensors")
        )
        if not checkpoint.path.is_file():
            raise InputError(f"There is no checkpoint at {checkpoint.path}. Check the path.")
        if checkpoint.card and checkpoint.card.architecture != architecture:
            raise InputError(
                f"{checkpoint.path} has architecture {checkpoint.card.architecture}; expected "
                f"{architecture}. Pass it to the option for that architecture, or choose "
                "another file."
            )
        return checkpoint

    @cached_property
    def card(self) -> ModelCard | None:
        """The model card, or None if `twin train` did not write the file.

        Raises:
            InputError: If the file or its card cannot be parsed.
        """
        if self.path.suffix != ".safetensors":
            return None
        try:
            with safe_open(self.path, "numpy") as file:
                card_json = (file.metadata() or {}).get(CARD_METADATA_KEY)
            return ModelCard.model_validate_json(card_json) if card_json else None
        except (OSError, SafetensorError, ValidationError) as error:
            raise InputError(
                f"{self.path} is not a readable checkpoint: {error}. Copy the file again, or "
                "choose another."
            ) from error

    @cached_property
    def info(self) -> ModelInfo:
        """The hash of the file as the fingerprint, with the provenance from the card."""
        fingerprint = xxhash.xxh3_64_hexdigest(self.path.read_bytes())
        if (card := self.card) is None:
            return ModelInfo(fingerprint, "paper", "unknown: the checkpoint has no model card")
        scans = frozenset(card.training_scans)
        return ModelInfo(fingerprint, card.preset, card.trained_on, card.horizon_days, scans)

    def load_into(self, network: nn.Module) -> None:
        """Load the weights into `network`. Raises `InputError` if their names or shapes differ."""
        from safetensors.torch import load_file

        try:
            network.load_state_dict(load_file(self.path))
        except RuntimeError as error:
            raise InputError(
                f"The weights in {self.path} do not match the architecture in its model card. "
                "Choose another checkpoint, or train it again."
            ) from error


def save_checkpoint(path: Path, network: nn.Module, card: ModelCard) -> None:
    """Write the weights of `network` as float16, with `card`, atomically to `path`."""
    from safetensors.torch import save

    tensors = {
        # Running statistics stay float32, because a variance can overflow float16.
        name: (
            tensor.half() if tensor.is_floating_point() and "running_" not in name else tensor
        ).contiguous()
        for name, tensor in network.state_dict().items()
    }
    with write_atomically(path, temporary_name=f"{path.name}.partial") as temporary_path:
        temporary_path.write_bytes(save(tensors, {CARD_METADATA_KEY: card.model_dump_json()}))
