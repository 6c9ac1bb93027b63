"""Components that both networks share: blocks, inputs, checkpoints and device selection."""
