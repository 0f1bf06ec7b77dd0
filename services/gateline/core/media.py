"""Separates the binary blocks of an MCP tool's output from its text, since a model cannot read base64."""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

_MAX_IMAGE_LENGTH = 5 * 2**20
"""In base64 characters. A provider rejects the whole request for one larger or unreadable image."""
_MAX_IMAGE_COUNT = 20
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


@dataclass(frozen=True)
class Image:
    """Untrusted, like the output that it came from."""

    media_type: str
    base64: str = field(repr=False)


def replace_media(output: Any) -> Any:
    """Return `output` with a short note in place of the data of each image, audio clip and blob."""
    blocks = _get_blocks(output)
    replaced = [_replace_block(block) for block in blocks]
    return output if replaced == blocks else output | {"content": replaced}


def extract_images(output: Any) -> list[Image]:
    """Return the images in `output` that model providers accept, with the media type that their data has."""
    images = []
    for block in _get_blocks(output):
        match block:
            case {"type": "image", "data": str(text)} | {"type": "resource", "resource": {"blob": str(text)}}:
                if media_type := _detect_media_type(text):
                    images.append(Image(media_type, text))
    return images[:_MAX_IMAGE_COUNT]


def _get_blocks(output: Any) -> list[Any]:
    blocks = output.get("content") if isinstance(output, dict) else None
    return blocks if isinstance(blocks, list) else []


def _replace_block(block: Any) -> Any:
    match block:
        case {"type": "image" | "audio", "data": str(text), "mimeType": _}:
            return block | {"data": _format_note(text)}
        case {"type": "resource", "resource": {"blob": str(text)} as resource}:
            return block | {"resource": resource | {"blob": _format_note(text)}}
    return block


def _format_note(text: str) -> str:
    if text.startswith("["):  # It is a note already.
        return text
    return f"[{len(text.rstrip('=')) * 3 // 4:,} bytes, not shown as text]"


def _detect_media_type(text: str) -> str | None:
    try:
        data = base64.b64decode(text, validate=True) if len(text) <= _MAX_IMAGE_LENGTH else b""
    except ValueError:
        return None
    return next((media_type for media_type, signature in _SIGNATURES.items() if signature.match(data)), None)
