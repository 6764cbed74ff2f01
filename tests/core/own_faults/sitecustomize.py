"""On a proxy's PYTHONPATH, makes the method named in FAULT raise, the first time it is called."""

import os
import pkgutil

_owner_name, _, _name = os.environ["FAULT"].rpartition(".")
_owner = pkgutil.resolve_name(_owner_name)
_method = getattr(_owner, _name)


def _fail_once(*_):
    setattr(_owner, _name, _method)
    raise RuntimeError("planted")


setattr(_owner, _name, _fail_once)
