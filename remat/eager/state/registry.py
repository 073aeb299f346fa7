"""Lets users say which objects a replay leaves alone, and which it rewinds in any case."""

from collections import OrderedDict

from torch.utils.hooks import RemovableHandle

exempt: OrderedDict[int, object] = OrderedDict()
registered: OrderedDict[int, object] = OrderedDict()


def never_rewind(state: object) -> RemovableHandle:
    """Makes every replay leave an object alone, or all objects of a class, with all that they hold.

    The result has `remove()`, and is also a context manager.
    """
    return _add(exempt, state)


def always_rewind(state: object) -> RemovableHandle:
    """Makes every replay rewind a tensor, generator, list, dict or object, with the numbers in it.

    The result has `remove()`, and is also a context manager.
    """
    if isinstance(state, type):
        raise TypeError(f"pass an object to rewind, not the class {state.__name__}")
    return _add(registered, state)


def _add(table: OrderedDict[int, object], state: object) -> RemovableHandle:
    if state is None or isinstance(state, (int, float, complex, str, bytes)):
        raise TypeError(f"{state!r} cannot change. Pass the list, dict or object that holds it.")
    handle = RemovableHandle(table)
    table[handle.id] = state
    return handle
