"""A Celery app. Run as a script it calls a task, pings the worker and watches its events, with a line for each result."""

import itertools
import os
import sys
import threading
import time

from celery import Celery
from kombu import Queue
from kombu.transport.pyamqp import Transport

TIMEOUT_S = 5
app = Celery("celery_rollout", broker=os.environ["AMQP_URL"], backend="rpc://")
app.conf.update(task_acks_late=True, task_queues=[Queue("celery", queue_arguments={"x-queue-type": "quorum"})])
# Before 5.5, Celery asks for a global prefetch, which a quorum queue refuses behind HAProxy.
Transport.qos_semantics_matches_spec = lambda *_: True


@app.task(name="echo")
def echo(number):
    return number


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def watch():
    handlers = {"task-succeeded": lambda event: say("event", event["result"])}
    while True:
        try:
            with app.connection() as connection:
                receiver = app.events.Receiver(connection, handlers=handlers)
                receiver.on_consume_ready = lambda *_, **__: say("watching")
                receiver.capture(limit=None, timeout=None, wakeup=False)
        except Exception:
            say("closed")
            time.sleep(0.1)


def ping():
    return bool(app.control.inspect(timeout=TIMEOUT_S, limit=1).ping())


if __name__ == "__main__":
    threading.Thread(target=watch, daemon=True).start()
    while not ping():
        pass
    for number in itertools.count():
        try:
            is_answered = echo.delay(number).get(timeout=TIMEOUT_S) == number and (number % 5 > 0 or ping())
        except Exception as error:
            print(repr(error), file=sys.stderr)
            is_answered = False
        say("answered" if is_answered else "failed", number)
        time.sleep(0.1)
