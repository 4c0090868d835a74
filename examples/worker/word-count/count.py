#!/usr/bin/env python3
"""The second bolt: `count.py DATABASE` counts words, and `count.py DATABASE --totals` prints the counts.

A tuple can come twice, and this process can die at any moment. So it keeps no sum in memory: it stores each
word under its place in the text, where a repeat changes nothing, and acks only after that.
"""

import sqlite3
import sys

database = sqlite3.connect(sys.argv[1], timeout=20, isolation_level=None)
database.execute("PRAGMA journal_mode = WAL")
database.execute("CREATE TABLE IF NOT EXISTS words (place TEXT PRIMARY KEY, word TEXT)")

if sys.argv[2:] == ["--totals"]:
    for word, total in database.execute("SELECT word, count(*) FROM words GROUP BY 1 ORDER BY 2 DESC, 1"):
        print(total, word)
    sys.exit()

from multilang import frames, send  # Importing it takes over stdout.

for frame in frames():
    if frame["stream"] == "__heartbeat":
        send(command="sync")
    else:
        database.execute("INSERT OR IGNORE INTO words VALUES (?, ?)", frame["tuple"])
        send(command="ack", id=frame["id"])
