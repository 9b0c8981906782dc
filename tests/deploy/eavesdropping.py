"""What a packet capture on a host gives away of one request."""

import json

import numpy as np

from tests.bed.nat import capturing_on

PROMPT = "The safe's code is 4711"
WINDOW = 8  # values in a row


def readable(project, model, host, boundary, **options):
    """What can be read on any of the host's interfaces. A link there starts at the layer `boundary`."""
    import torch
    import transformers

    file = project.folder / "request.pcap"
    with capturing_on(host, file) as seen:
        project.json("generate", "--raw", "--max-tokens", 4, PROMPT, **options)
    assert seen.packets("tcp and greater 256 and not port 22 and not port 1337"), (
        "the capture missed the link"
    )

    ids = transformers.AutoTokenizer.from_pretrained(model)(PROMPT).input_ids
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        hidden = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states[boundary][0]
    wire = file.read_bytes()
    found = {
        "prompt": PROMPT.encode() in wire,
        "tokens": json.dumps(ids, separators=(",", ":"))[1:-1].encode() in wire,
        "hidden states": any(_holds(wire, row[:WINDOW]) for row in hidden.numpy()),
    }
    return {name for name, is_there in found.items() if is_there}


def _holds(wire, values):
    """At any alignment, and up to the rounding in which two implementations differ."""
    for offset in range(4):
        floats = np.frombuffer(wire, np.float32, (len(wire) - offset) // 4, offset)
        windows = np.lib.stride_tricks.sliding_window_view(floats, len(values))
        with np.errstate(all="ignore"):
            if (np.abs(windows - values) < 1e-3).all(axis=1).any():
                return True
    return False
