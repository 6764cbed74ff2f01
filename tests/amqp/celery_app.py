"""An ordinary Celery application. Its broker comes from CELERY_BROKER_URL."""

from celery import Celery

app = Celery("sums", backend="rpc://")


@app.task(name="add")
def add(a, b):
    return a + b


@app.task(name="divide", acks_late=True)
def divide(a, b):
    return a / b
