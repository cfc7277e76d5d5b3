"""Turns a PyTorch model into a `meshplan.v1.Graph`.

Each part uses only those after it:

    worker         the process in which a server captures a Hugging Face configuration
    hf_model       builds that configuration's model
    capture        `meshplan.capture`
    tracer         one trace: the graph, and the conditions under which it stays true
    convert/       writes what `torch.export` gives as a message
    intercept/     catches what `torch.export` would drop or refuse
    tracing/       runs `torch.export`
    python_state/  watches the Python state that the model's code reads and writes
"""
