"""The SegMamba process model."""

from pathlib import Path

from twin.core.state import Proposal, State
from twin.networks.checkpoint import Checkpoint


class SegMambaModel:
    """Proposes the future proxy with a SegMamba network.

    Args:
        checkpoint: A checkpoint in this package's format or in the public SegMamba format. The
            default is the bundled compact weights.

    Raises:
        InputError: The checkpoint is missing or invalid.
    """

    def __init__(self, checkpoint: str | Path | None = None) -> None:
        self._checkpoint = Checkpoint.from_path_or_default("segmamba", checkpoint)
        # Reject an invalid file before a twin records its path.
        if self._checkpoint.card is None:
            from twin.forecasters.segmamba.inference import load_network

            load_network(self._checkpoint, self._checkpoint.info.fingerprint)
        self.info = self._checkpoint.info

    def propose(self, state: State, days: int) -> Proposal:
        from twin.forecasters.segmamba.inference import predict_proposal

        return predict_proposal(self._checkpoint, state, days)
