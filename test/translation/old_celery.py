"""A Celery app with default queues. As a script it is the caller. flows.ts describes what both print."""

import itertools
import os
import signal
import sys
import time

from celery import Celery

app = Celery("old_celery", broker=os.environ["AMQP_URL"], backend="rpc://")
# A lost connection must show, so nothing is tried twice.
app.conf.update(
    broker_connection_retry=False,
    task_publish_retry=False,
    task_acks_late=True,
    worker_prefetch_multiplier=2,
    worker_redirect_stdouts=False,
)


@app.task(name="note", ignore_result=True)
def note(flow, number):
    os.write(1, f"received {flow} {number}\n".encode())


@app.task(name="double")
def double(number):
    return 2 * number


def call_until_stopped():
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    for number in itertools.takewhile(lambda _: not stopping, itertools.count()):
        print("sent celery", number)
        note.delay("celery", number)
        print("sent celery-eta", number)
        note.apply_async(["celery-eta", number], countdown=1)
        assert double.delay(number).get(timeout=60) == 2 * number
        time.sleep(0.1)


def call_past_waiting_tasks():
    """More tasks wait for their time than the worker's prefetch, which it must raise to get the last one."""
    for number in range(25):
        note.apply_async(["far-off", number], countdown=3600)
    assert double.delay(21).get(timeout=60) == 42
    assert app.control.inspect(timeout=60, limit=1).ping()


if __name__ == "__main__":
    {"steady": call_until_stopped, "far-off": call_past_waiting_tasks}[sys.argv[1]]()
