"""Rounds with pika's blocking connection. rounds.ts describes the output."""

import itertools
import sys
import time

import pika

REPLY_TO = "amq.rabbitmq.reply-to"
url, timeout_s = sys.argv[1], float(sys.argv[2])
replies = {}


def on_work(channel, method, _, body):
    print("received", body.decode())
    channel.basic_ack(method.delivery_tag)


def on_call(channel, method, properties, body):
    channel.basic_publish("", properties.reply_to, b"re:" + body, pika.BasicProperties(correlation_id=body.decode()))
    channel.basic_ack(method.delivery_tag)


def on_reply(_channel, _method, properties, body):
    replies[properties.correlation_id] = body.decode()


connection = pika.BlockingConnection(pika.URLParameters(url))
channel = connection.channel()
channel.add_on_cancel_callback(lambda _: print("error cancelled"))
channel.confirm_delivery()
channel.basic_qos(prefetch_count=3)
for queue, handler in ("work", on_work), ("calls", on_call):
    channel.queue_declare(queue, durable=True)
    channel.basic_consume(queue, handler)
channel.basic_consume(REPLY_TO, on_reply, auto_ack=True)

for number in map(str, itertools.count()):
    print("begin", number)
    for index in range(5):
        channel.basic_publish("", "work", f"{number}.{index}", pika.BasicProperties(delivery_mode=2), mandatory=True)
        print("sent", f"{number}.{index}")
    channel.basic_publish("", "calls", number, pika.BasicProperties(reply_to=REPLY_TO))
    deadline = time.monotonic() + timeout_s
    while number not in replies and time.monotonic() < deadline:
        connection.process_data_events(0.05)
    print({f"re:{number}": "answered", None: "timeout"}[replies.get(number)], number)
    connection.sleep(0.05)
