"""Checkpoint discovery, deserialization, state dict loading, LoRA merging and training steps."""
