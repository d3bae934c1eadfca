"""What programs may rely on, one fact a line. After adding to it, run `python -m tests.project.public_surface`."""

import importlib
import inspect
from pathlib import Path

from google.protobuf import descriptor_pb2

from riffle.v1 import checkpoint_pb2, riffle_pb2
from riffle_server.formats.registry import BUILT_IN, format_class
from tests.project.test_manual import commands

PINNED = Path(__file__).parents[1] / "golden" / "public_surface.txt"
MODULES = ("riffle", "riffle.torch", "riffle.hf", "riffle.lightning", "riffle.ray", "riffle_server.formats")


def _arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        plain = isinstance(each.default, str | int | float | None)
        yield f"{name}({each.name}: {where}{f' = {each.default!r}' if plain else ''})"


def _python():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isfunction(value):
                yield from _arguments(name, value)
            for attribute, member in vars(value).items() if inspect.isclass(value) else ():
                if not attribute.startswith("_") or attribute == "__init__":
                    full = f"{name}.{attribute}"
                    yield from _arguments(full, member) if inspect.isfunction(member) else [full]


def _protocol():
    for module in (checkpoint_pb2, riffle_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in message.field:
                kind = field.type_name or field.Type.Name(field.type)
                yield f"proto {message.name}.{field.name} = {field.number} {field.Label.Name(field.label)} {kind}"
        yield from (f"proto {each.name} = {each.number}" for enum in file.enum_type for each in enum.value)
        for call in (call for service in file.service for call in service.method):
            streams = call.client_streaming, call.server_streaming
            yield f"rpc {call.name} {call.input_type} {call.output_type} {streams}"


def public_surface():
    flags = (f"{name} {flag}" for name, command in commands() for each in command.params for flag in each.opts)
    options = (f"format {name} {option}" for name in BUILT_IN for option in ("name", *format_class(name).option_names))
    return {*_python(), *_protocol(), *flags, *options}


if __name__ == "__main__":
    released = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted(public_surface().union(released))))
