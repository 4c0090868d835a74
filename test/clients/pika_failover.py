"""The pika side of test/proxy/failover.ts. It prints one line for each event, and never reconnects."""

import signal
import sys
import time

import pika

url, queue = sys.argv[1:3]
count, window, body_bytes = map(int, sys.argv[3:])
PERSISTENT = pika.BasicProperties(delivery_mode=2)
unconfirmed = {}  # Ordered, by delivery tag.
sent = 0
finishing = finished = False


def now_ms():
    return time.monotonic() * 1000


def fail(*details):
    print("error", *details, flush=True)
    sys.exit(1)


def finish(*_):
    global finishing
    finishing = True


def publish(channel):
    global sent, finished
    while len(unconfirmed) < window and not finished:
        if finishing and sent >= count:
            finished = True
            print("finished")
            return
        print("sent", sent, now_ms())
        channel.basic_publish("", queue, str(sent).ljust(body_bytes), PERSISTENT)
        sent += 1
        unconfirmed[sent] = None


def on_confirm(channel, method):
    last = method.delivery_tag
    if not isinstance(method, pika.spec.Basic.Ack) or last not in unconfirmed:
        fail(method)
    while last in unconfirmed:
        tag = next(iter(unconfirmed)) if method.multiple else last
        del unconfirmed[tag]
        print("confirmed", tag - 1, now_ms())
    publish(channel)


def on_delivery(channel, method, _, body):
    print("delivered", body.decode().rstrip(), method.redelivered)
    channel.basic_ack(method.delivery_tag)


def start_consuming(channel):
    channel.add_on_close_callback(fail)
    channel.add_on_cancel_callback(fail)
    channel.queue_declare(queue, durable=True)
    channel.basic_qos(prefetch_count=window)
    channel.basic_consume(queue, on_delivery, callback=lambda _: connection.channel(on_open_callback=start_publishing))


def start_publishing(channel):
    channel.add_on_close_callback(fail)
    channel.confirm_delivery(lambda frame: on_confirm(channel, frame.method), callback=lambda _: publish(channel))


def flush():
    sys.stdout.flush()
    connection.ioloop.call_later(0.05, flush)


signal.signal(signal.SIGUSR1, finish)
connection = pika.SelectConnection(
    pika.URLParameters(url),
    on_open_callback=lambda _: connection.channel(on_open_callback=start_consuming),
    on_open_error_callback=fail,
    on_close_callback=fail,
)
flush()
connection.ioloop.start()
