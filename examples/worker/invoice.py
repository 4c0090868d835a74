#!/usr/bin/env python3
"""Turns an order into an invoice, and dead-letters an order that makes no sense:

warren worker orders --publish invoices --publish-type application/json -- examples/worker/invoice.py
"""

import json
import os
import sys

with open(3, encoding="utf-8") as descriptor:
    metadata = json.load(descriptor)

try:
    order = json.load(sys.stdin.buffer)
    cents = sum(item["cents"] * item["quantity"] for item in order["items"])
except (ValueError, KeyError, TypeError) as error:
    print(f"not an order: {error!r}", file=sys.stderr)
    sys.exit(os.EX_DATAERR)  # 65: no retry would help

json.dump({"order": metadata.get("messageId"), "cents": cents}, sys.stdout)
