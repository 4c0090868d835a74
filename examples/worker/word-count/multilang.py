"""As much of the multilang protocol as the word count needs."""

import json
import os
import sys

# The protocol keeps the real stdout to itself. From here on, print() and child processes write to stderr.
_output = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def send(**frame):
    _output.write(json.dumps(frame) + "\nend\n")
    _output.flush()


def frames():
    """Answers the handshake, then yields each frame until the worker closes stdin."""
    lines = []
    for line in sys.stdin:
        if line != "end\n":
            lines.append(line)
            continue
        frame = json.loads("".join(lines))
        lines.clear()
        if "pidDir" in frame:
            send(pid=os.getpid())
        else:
            yield frame
