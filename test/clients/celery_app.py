"""A Celery app. Run as a script it is the caller, and rounds.ts describes its output and the worker's."""

import itertools
import os
import time

from celery import Celery
from celery.exceptions import TimeoutError

TIMEOUT_S = float(os.environ["CALL_TIMEOUT_S"])
app = Celery("celery_app", broker=os.environ["AMQP_URL"], backend="rpc://")
# A lost connection must show, so nothing is tried twice.
app.conf.update(
    broker_connection_retry=False,
    task_publish_retry=False,
    task_acks_late=True,
    worker_prefetch_multiplier=2,
    worker_redirect_stdouts=False,
)


@app.task(name="work", ignore_result=True)
def work(name):
    os.write(1, f"received {name}\n".encode())


@app.task(name="add")
def add(left, right):
    return left + right


def answers(number):
    # More tasks wait for their time than the worker's prefetch of 2, so it must raise that to get the rest.
    if number % 5 == 0:
        for _ in range(4):
            work.apply_async(["far-off"], countdown=3600)
    results = [add.delay(number, 1), add.apply_async([number, 2], countdown=0.2)]
    try:
        sums = [result.get(timeout=TIMEOUT_S) for result in results]
    except TimeoutError:
        return False
    assert sums == [number + 1, number + 2], sums
    return ping(TIMEOUT_S)


def ping(timeout_s):
    pongs = app.control.inspect(timeout=timeout_s, limit=1).ping()
    return list((pongs or {}).values()) == [{"ok": "pong"}]


if __name__ == "__main__":
    while not ping(1):
        pass
    for number in itertools.count():
        print("begin", number)
        for index in range(5):
            work.delay(f"{number}.{index}")
            print("sent", f"{number}.{index}")
        print("answered" if answers(number) else "timeout", number)
        time.sleep(0.05)
