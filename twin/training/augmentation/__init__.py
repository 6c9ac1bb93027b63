"""Patch sampling and augmentation. Every operation runs on the training device."""
