"""Explicit serialisers, which keep stored names independent of class and attribute names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Schema:
    name: str
    attributes: Mapping[str, str]
    """The attribute name for each stored key, in stored order."""


SCHEMAS: dict[type, Schema] = {}


def register_schema[Class: type](name: str, keys: str = "", **attributes: str) -> Callable[[Class], Class]:
    """Store a dataclass as `name`, with the space-separated `keys`. Neither may change once released.

    `attributes` maps a key to its attribute, where the two differ.
    """

    def register_class(cls: Class) -> Class:
        SCHEMAS[cls] = Schema(name, {key: attributes.get(key, key) for key in keys.split()})
        return cls

    return register_class


def to_record(item: Any) -> dict[str, Any]:
    """Serialise `item`. A field that its schema lacks is omitted at its default, so old digests hold."""
    attributes = SCHEMAS[type(item)].attributes
    added_fields = (field for field in fields(item) if field.compare and field.name not in attributes.values())
    return {key: getattr(item, attribute) for key, attribute in attributes.items()} | {
        field.name: value for field in added_fields if (value := getattr(item, field.name)) != field.default
    }


def from_record[Item](cls: type[Item], record: Mapping[str, Any]) -> Item:
    attributes = SCHEMAS[cls].attributes
    return cls(**{attributes.get(key, key): value for key, value in record.items()})
