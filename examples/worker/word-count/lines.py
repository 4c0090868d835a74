#!/usr/bin/env python3
"""The spout: emits [place, text] for each line of a file, and again if the broker refuses it.

Restarted, it begins the file anew. That is safe, because the counting bolt knows a repeat by its place.
"""

import sys
from collections import deque

from multilang import frames, send

path = sys.argv[1]
with open(path, encoding="utf-8-sig") as file:
    lines = file.readlines()
unsent = deque(range(len(lines)))

for frame in frames():
    if frame["command"] == "next" and unsent:
        index = unsent.popleft()
        send(command="emit", id=index, tuple=[f"{path}:{index + 1}", lines[index]], need_task_ids=False)
    elif frame["command"] == "fail":
        unsent.append(frame["id"])
    send(command="sync")
