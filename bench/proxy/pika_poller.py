"""Prints how many basic.get a second pika makes, each acked. The time that it takes to fill the queue is left out."""

import sys
import time

import pika

url, queue, has_messages, seconds = sys.argv[1], sys.argv[2], sys.argv[3] == "true", float(sys.argv[4])
BATCH = 500

connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.tx_select()
poller = connection.channel()
gets, elapsed = 0, 0.0
while elapsed < seconds:
    if has_messages:
        for _ in range(BATCH):
            channel.basic_publish("", queue, b"x" * 1024, pika.BasicProperties(delivery_mode=2))
        channel.tx_commit()
    began = time.perf_counter()
    for _ in range(BATCH):
        method, _properties, _body = poller.basic_get(queue)
        assert (method is not None) == has_messages
        if method:
            poller.basic_ack(method.delivery_tag)
    elapsed += time.perf_counter() - began
    gets += BATCH
connection.close()
print(gets / elapsed)
