"""Bundles, the scorer and HTTP. No torch, TorchRec or Ray."""
