"""URL QUEUES PER_SECOND: numbers messages over unrelated queues until stdin closes, and prints what came back."""

import json
import sys
import threading
import time

import pika

url, queues, per_second = sys.argv[1], [f"queue-{n}" for n in range(int(sys.argv[2]))], int(sys.argv[3])
received = {queue: [] for queue in queues}
stopping = threading.Event()
threading.Thread(target=lambda: (sys.stdin.read(), stopping.set()), daemon=True).start()

consumer = pika.BlockingConnection(pika.URLParameters(url))
channel = consumer.channel()
channel.basic_qos(prefetch_count=50)


def take(on, delivery, _properties, body):
    received[delivery.routing_key].append(int(body))
    on.basic_ack(delivery.delivery_tag)


for queue in queues:
    channel.queue_declare(queue, durable=True)
    channel.basic_consume(queue, take)
threading.Thread(target=channel.start_consuming, daemon=True).start()

publisher = pika.BlockingConnection(pika.URLParameters(url))
out = publisher.channel()
rounds, began = 0, time.monotonic()
while not stopping.is_set():
    for queue in queues:
        out.basic_publish("", queue, str(rounds), pika.BasicProperties(delivery_mode=2))
    rounds += 1
    publisher.sleep(max(0, began + rounds * len(queues) / per_second - time.monotonic()))

deadline = time.monotonic() + 30
while any(len(numbers) < rounds for numbers in received.values()) and time.monotonic() < deadline:
    publisher.sleep(0.05)
wrong = [queue for queue, numbers in received.items() if numbers != list(range(rounds))]
print(json.dumps({"sent": rounds * len(queues), "wrong": wrong}))
