"""What programs may rely on, one fact a line. After adding to it, run `python -m tests.project.public_surface`.

For a module of STACKS, add its name to that command, and run it where the stack is installed.
"""

import importlib
import inspect
import sys
from pathlib import Path

from google.protobuf import descriptor_pb2

from riffle._stream.source_info import SourceInfo
from riffle.v1 import checkpoint_pb2, riffle_pb2
from riffle_server.formats.contract import check_format
from riffle_server.formats.registry import BUILT_IN, format_class
from riffle_server.stages.contract import check_stage
from riffle_server.stages.plugins.base import ColumnMaker, Plugin
from riffle_server.storage.files import File
from tests.project.test_manual import commands

PINNED = Path(__file__).parents[1] / "golden" / "public_surface.txt"
MODULES = (
    "riffle",
    "riffle.torch",
    "riffle.hf",
    "riffle.trl",
    "riffle.lightning",
    "riffle.ray",
    "riffle_server.formats",
    "riffle_server.stages",
)
STACKS = ("riffle.torchtitan", "riffle.megatron", "riffle.jax")  # tests/stacks checks these
# Riffle's own code uses these across modules, but the manual does not offer them.
NOT_OFFERED = {
    "Batch": {"__init__"},
    "File": {"__init__", "check", "is_local", "read_into", "will_read"},
    "Format": {"as_released"},
    "Piece": {"skip", "tokens", "unfinished"},
    "Scan": {"__init__", "digest", "digest_covers_all", "each_piece", "mappable", "piece", "pieces"},
    "Shard": {"__init__"},
}


def _callable(name, function):
    yield name
    arguments = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(arguments):
        where = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        plain = isinstance(each.default, str | int | float | None)
        yield f"{name}({each.name}: {where}{f' = {each.default!r}' if plain else ''})"


def _members(name, kind):
    """A hook that a framework's class has too is the framework's to change."""
    foreign = [base for base in kind.__mro__[1:] if not base.__module__.startswith("riffle")]
    left_out = NOT_OFFERED.get(kind.__name__, set())
    for attribute in vars(kind).keys() - left_out:
        is_own = not attribute.startswith("_") and not any(hasattr(base, attribute) for base in foreign)
        if is_own or attribute == "__init__":
            member, full = getattr(kind, attribute), f"{name}.{attribute}"
            yield from _callable(full, member) if inspect.isroutine(member) else [full]


def _offered(*module_names):
    modules = map(importlib.import_module, module_names)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def _python():
    values = _offered(*MODULES) | {
        "stream.sources[]": SourceInfo,
        "shard.file": File,
        "riffle_server.formats.contract.check_format": check_format,
        "riffle_server.stages.contract.check_stage": check_stage,
        "any stage": Plugin,
        "a map or transform": ColumnMaker,
    }
    return _facts(values)


def _facts(values):
    for name, value in values.items():
        yield from _callable(name, value) if inspect.isfunction(value) else [name]
        yield from _members(name, value) if inspect.isclass(value) else ()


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


def stack_surface(module):
    values = _offered(module)
    configs = {f"{name}.Config": value.Config for name, value in values.items() if hasattr(value, "Config")}
    return set(_facts(values | configs))


def unpinned(module):
    """The facts of a stack's adapter that are new or gone."""
    return stack_surface(module) ^ {line for line in PINNED.read_text().splitlines() if line.startswith(module)}


if __name__ == "__main__":
    found = stack_surface(sys.argv[1]) if sys.argv[1:] else public_surface()
    released = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted(found.union(released))))
