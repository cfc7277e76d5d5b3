"""The colours of the report's charts and bars."""

INK, MUTED, GRID, ALARM = "#1c2433", "#667085", "#e9ecf2", "#c62f3b"
BLUE, ORANGE, TEAL = "#3566d6", "#ec9a3c", "#22a195"
# From the bottom of a stack to its top, so what stays for a whole step comes first.
MEMORY_COLOURS = {
    "parameters": "#24408e",
    "optimizer": "#6b8fe3",
    "batch and buffers": "#a9b3c4",
    "gradients": TEAL,
    "activations": ORANGE,
    "gathered copies": "#9668c9",
    "kernel workspace": "#8a6a4f",
}
TIME_COLOURS = {
    "computation": BLUE,
    "recomputation": ORANGE,
    "activation traffic": TEAL,
    "parameter traffic": "#9668c9",
    "optimizer": "#6b8fe3",
    "offload": "#8a6a4f",
    "pipeline waits": "#a9b3c4",
    "waits for the host": "#c9668f",
}
PASS_COLOURS = {
    "forward": BLUE,
    "backward": ORANGE,
    "weights' gradients": TEAL,
    "gather": "#9668c9",
    "reduce": "#c9668f",
    "optimizer": "#6b8fe3",
}
