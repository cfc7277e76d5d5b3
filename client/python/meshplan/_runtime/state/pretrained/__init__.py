"""Reads and writes weights in the formats of safetensors, transformers and PEFT.

These modules know nothing about plans or ranks.
"""
