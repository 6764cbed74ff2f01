"""The embedded backend with a fault built in. The folder beside this file installs them."""

from dataclasses import replace

from twisted.internet.defer import succeed

from proxy.backends import embedded
from proxy.core.clock import later


def _engine(context):
    return embedded.create(replace(context, url="embedded:"))


def dropping(context):
    """Confirms one of the shop's orders without storing it, and notes which that was."""
    engine, note = _engine(context), context.config_dir / "dropped"
    store = engine.publish

    def publish(parcels, atomic=False):
        (address, (first, *rest)), *others = parcels
        if context.tenant == "shop" and address.key == "orders" and rest and not note.exists():
            note.write_text(first.headers["x-id"])
            parcels = [(address, rest), *others]
        return store(parcels, atomic)

    engine.publish = publish
    return engine


def hasty(context):
    """Confirms at once, and stores a second later."""
    engine = _engine(context)
    store = engine.publish

    def publish(parcels, atomic=False):
        later(1, store, parcels, atomic)
        return succeed([])

    engine.publish = publish
    return engine
