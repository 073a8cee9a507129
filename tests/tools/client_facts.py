"""Prints, one fact a line, what `nodectl.client` offers in the installation that runs this."""

import inspect
import typing

from nodectl import client


def about_function(name, function):
    """Yield a fact for each way to call it, so that a wider signature only adds facts."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    variadic = [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = [p.name for p in parameters if p.default is p.empty and p not in variadic]
    yield f"{name} needs only ({', '.join(needed)})"
    for position, p in enumerate(parameters):
        if p.kind is p.VAR_POSITIONAL:
            yield f"{name} takes any number of arguments from position {position}"
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {p.name} at position {position}"
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            default = f"{p.default:g}" if type(p.default) in (int, float) else repr(p.default)
            yield f"{name} takes {p.name}={'...' if p.default is p.empty else default}"


def about_export(name, value):
    yield f"{name} is exported"
    if typing.is_typeddict(value):
        for key in value.__annotations__:
            yield f"{name} has {key}" + (": always" if key in value.__required_keys__ else "")
    elif inspect.isclass(value):
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if method == "__init__" or not method.startswith("_"):
                yield from about_function(f"{name}.{method}", function)
        if issubclass(value, Exception):
            yield f"{name}.code is {value('message').code} by default"
            yield from (f"{name} is a kind of {base.__name__}" for base in value.__mro__[1:-2])


if __name__ == "__main__":
    for name in client.__all__:
        print(*about_export(name, getattr(client, name)), sep="\n")
