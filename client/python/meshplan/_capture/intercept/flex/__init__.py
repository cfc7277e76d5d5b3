"""Captures the model's own calls of FlexAttention."""
