"""pika as another producer. It runs the JSON steps on standard input, and prints what the `get` steps found.

A step's `written` is a message's properties in hex, for values that pika itself would not write.
"""

import json
import sys
import time

import pika


class Written(pika.BasicProperties):
    def __init__(self, written=""):
        super().__init__()
        self.written = written

    def encode(self):
        return [bytes.fromhex(self.written)]

    def decode(self, encoded, offset=0):
        self.written = encoded[offset:].hex()
        return self


pika.spec.props[Written.INDEX] = Written
connection = pika.BlockingConnection(pika.URLParameters(sys.argv[1]))
channel = connection.channel()
channel.confirm_delivery()
found = []
for step in json.load(sys.stdin):
    if "exclusive" in step:
        found.append(channel.queue_declare(step["exclusive"], exclusive=True).method.queue)
    elif "get" in step:
        while (got := channel.basic_get(step["get"], auto_ack=True))[0] is None:
            time.sleep(0.05)
        found.append({"written": got[1].written, "body": got[2].hex()})
    else:
        properties = Written(step["written"]) if "written" in step else pika.BasicProperties(**step.get("properties", {}))
        if step.get("replyToLast"):
            properties.reply_to = found[-1]
        channel.basic_publish(step.get("exchange", ""), step["to"], bytes.fromhex(step["body"]), properties, True)
connection.close()
print(json.dumps(found))
