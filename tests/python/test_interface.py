"""The public names and signatures still offer all that tests/abi/python.txt lists."""

import importlib
import inspect
import pkgutil
from pathlib import Path
from typing import Literal, get_args, get_origin

import hipkv
import hipkv.compat

BASELINE = Path(__file__).parents[1] / "abi/python.txt"


def public_objects():
    for name in hipkv.__all__:
        yield name, getattr(hipkv, name)
    for found in pkgutil.iter_modules(hipkv.compat.__path__):
        module = importlib.import_module(f"hipkv.compat.{found.name}")
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", "") == module.__name__:
                yield f"compat.{found.name}.{name}", value


def parameter_facts(function):
    parameters = inspect.signature(function).parameters.values()
    required = [each.replace(annotation=each.empty) for each in parameters]
    required = [str(each) for each in required if each.default is each.empty]
    yield f"requires ({', '.join(required)})"
    for position, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {position}"
        yield f"takes {each.name}{default}{place}"


def facts(value):
    """Each stays true when something optional is added."""
    if get_origin(value) is Literal:
        yield from (f"allows {choice}" for choice in get_args(value))
    elif inspect.isfunction(value):
        yield from parameter_facts(value)
    elif not inspect.isclass(value) or not value.__module__.startswith("hipkv"):
        yield "exists"
    elif issubclass(value, tuple):
        yield f"unpacks to ({', '.join(value._fields)})"
    elif issubclass(value, Exception):
        yield from (f"is {base.__name__}" for base in value.__mro__[1:-3])
    else:
        yield "exists"
        yield from (f"has {name}" for name in dir(value) if not name.startswith("_"))
        if inspect.isfunction(value.__init__):
            yield from parameter_facts(value)


def interface():
    return {f"{name} {fact}" for name, value in public_objects() for fact in facts(value)}


def test_nothing_stored_has_changed_or_gone():
    lost = set(BASELINE.read_text().splitlines()) - interface()
    assert not lost, "these no longer hold:\n" + "\n".join(sorted(lost))


def test_all_that_is_public_is_stored():
    new = interface() - set(BASELINE.read_text().splitlines())
    assert not new, f"add these lines to {BASELINE.name}:\n" + "\n".join(sorted(new))
