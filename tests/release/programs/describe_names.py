"""Prints, as JSON, what `import envusers` loaded, and what each `module:name` given as an argument is."""

import inspect
import json
import pkgutil
import sys

import envusers

exported, listed = list(envusers.__all__), dir(envusers)
loaded = sorted({"locust", "gevent.monkey", "requests"} & set(sys.modules))


def describe(name):
    try:
        value = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
    parameters = inspect.signature(value).parameters.values() if callable(value) else ()
    return {
        "repr": repr(value),
        "bases": [base.__name__ for base in getattr(value, "__mro__", ())],
        "parameters": [(each.name, each.kind.name, repr(each.default)) for each in parameters],
    }


print(json.dumps({"all": exported, "dir": listed, "loaded": loaded, "names": {n: describe(n) for n in sys.argv[1:]}}))
