"""This module changes a few fields of a claim in Kubernetes' protobuf encoding, and no other byte.

Opaque configuration is stored as the very text that its client sent, and kube-scheduler copies that
into an allocation. Any write in JSON takes the spaces out of the text, and the server refuses that
as a change to what may not change.
"""

from collections.abc import Callable, Iterable, Iterator

from giveway._kube.objects.dra import ClaimConsumer

_MAGIC = b"k8s\0"

# These are the numbers of fields: in the envelope, a claim, its metadata, its status, a consumer.
_OBJECT = 2
_METADATA, _STATUS = 1, 3
_RESOURCE_VERSION, _FINALIZERS = 6, 14
_RESERVED_FOR = 2
_API_GROUP, _RESOURCE, _NAME, _UID = 1, 3, 4, 5
# Kubernetes' messages have only these two types of field.
_VARINT, _BYTES = 0, 2


def with_version(encoded: bytes, version: str) -> bytes:
    return _with_values(encoded, _METADATA, _RESOURCE_VERSION, [version.encode()])


def with_finalizers(encoded: bytes, finalizers: Iterable[str]) -> bytes:
    return _with_values(encoded, _METADATA, _FINALIZERS, map(str.encode, finalizers))


def with_consumers(encoded: bytes, consumers: Iterable[ClaimConsumer]) -> bytes:
    def encode(each: ClaimConsumer) -> bytes:
        texts = {_API_GROUP: each.api_group, _RESOURCE: each.resource, _NAME: each.name}
        return b"".join(_field(n, text.encode()) for n, text in (texts | {_UID: each.uid}).items())

    return _with_values(encoded, _STATUS, _RESERVED_FOR, map(encode, consumers))


def _with_values(encoded: bytes, part: int, number: int, values: Iterable[bytes]) -> bytes:
    """Replace all values of one field in the metadata or the status of an encoded object."""

    def replace(old: bytes) -> bytes:
        kept = (whole for own, _, whole in _fields(old) if own != number)
        return b"".join((*kept, *(_field(number, value) for value in values)))

    envelope = encoded.removeprefix(_MAGIC)
    return _MAGIC + _changed(envelope, _OBJECT, lambda old: _changed(old, part, replace))


def _changed(message: bytes, number: int, change: Callable[[bytes], bytes]) -> bytes:
    return b"".join(
        _field(number, change(value)) if own == number else whole
        for own, value, whole in _fields(message)
    )


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each field's number, its content unless that is a number, and all of its bytes."""
    start = 0
    while start < len(message):
        tag, at = _read_varint(message, start)
        size, at = _read_varint(message, at)
        assert tag & 7 in (_VARINT, _BYTES)
        end = at + size if tag & 7 == _BYTES else at
        yield tag >> 3, message[at:end], message[start:end]
        start = end


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(content)) + content


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    """Return the number that starts here, and where it ends."""
    value = shift = 0
    while message[at] & 0x80:
        value |= (message[at] & 0x7F) << shift
        shift += 7
        at += 1
    return value | message[at] << shift, at + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
