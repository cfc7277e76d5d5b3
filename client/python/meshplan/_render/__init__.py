"""Turns plans and analyses into text, for the terminal and for the report. It imports no torch."""
