"""What each network is trained on: its batches and its loss."""
