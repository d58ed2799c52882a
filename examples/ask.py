"""Asks a running server for a ranker's scores, with NVIDIA's own client.

    python examples/ask.py [ADDRESS]

The ranker is one of `opsreg train` with an action. For ids that are text, send `opsreg.logs.id_of`.
"""

import sys

import numpy
from tritonclient.http import InferenceServerClient, InferInput

address = sys.argv[1] if sys.argv[1:] else "127.0.0.1:8000"
request = {  # One user has rated three films, and two others are to be scored.
    "item_ids": [50, 172, 181],
    "action_ids": [5, 5, 4],
    "timestamps": [881250949, 881251000, 881251100],
    "lengths": [3],
    "candidate_ids": [174, 243],
    "candidate_timestamps": [881252000, 881252000],
    "num_candidates": [2],
}
inputs = [
    InferInput(name, [1, len(values)], "INT64").set_data_from_numpy(numpy.array([values]))
    for name, values in request.items()
]
logits = InferenceServerClient(address).infer("model", inputs).as_numpy("output")[0]
for item, own in zip(request["candidate_ids"], logits, strict=True):
    print(f"item {item}:", *(f"{chance:.3f}" for chance in 1 / (1 + numpy.exp(-own))))
