"""A pika client written for RabbitMQ 3, which declares its queues before each publish. See flows.ts."""

import itertools
import signal
import sys

import pika

QUEUES = {
    "pika-lazy": {"durable": True, "arguments": {"x-queue-mode": "lazy"}},
    "pika-transient": {},
}


def on_message(channel, method, _, body):
    print("received", method.routing_key, body.decode())
    channel.basic_ack(method.delivery_tag)


stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
connection = pika.BlockingConnection(pika.URLParameters(sys.argv[1]))
channel = connection.channel()
channel.add_on_cancel_callback(lambda _: print("cancelled"))
channel.confirm_delivery()
channel.basic_qos(prefetch_count=5, global_qos=True)
for queue, options in QUEUES.items():
    channel.queue_declare(queue, **options)
    channel.basic_consume(queue, on_message)

for number in itertools.count():
    for queue, options in {} if stopping else QUEUES.items():
        channel.queue_declare(queue, **options)
        print("sent", queue, number)
        channel.basic_publish("", queue, str(number), pika.BasicProperties(delivery_mode=2), mandatory=True)
    connection.sleep(0.1)
