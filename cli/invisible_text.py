"""Escapes characters that hide or reorder text, and keeps those that emoji and scripts need."""

import re
import unicodedata

from ..streams.runtime.logs import escape_unprintable

_ZWNJ, _ZWJ = "\u200c", "\u200d"
_VIRAMA_COMBINING_CLASS = 9
_SELECTORS = "\u180b-\u180d\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef"
_FILLERS = "\u034f\u115f\u1160\u17b4\u17b5\u3164\uffa0"
"""Characters that have no glyph, although `str.isprintable` accepts them."""
# Only these tag sequences are drawn as flags. Any other would hide its text behind a black flag.
_FLAGS = "|".join(
    f"\U0001f3f4{''.join(chr(0xE0000 + ord(letter)) for letter in region)}\U000e007f"
    for region in ("gbeng", "gbsct", "gbwls")
)
_CONTEXTUAL_PATTERN = re.compile(f"({_FLAGS}|[{_ZWNJ}{_ZWJ}{_SELECTORS}{_FILLERS}])")
_SELECTOR_PATTERN = re.compile(f"[{_SELECTORS}]")
_KEYCAP_PATTERN = re.compile("[0-9#*]\ufe0f\u20e3")


def escape_invisible(text: str) -> str:
    """Escapes unprintable characters, except joiners and selectors that affect adjacent glyphs."""
    if text.isascii():
        return escape_unprintable(text)
    parts, start = [], 0
    for match in _CONTEXTUAL_PATTERN.finditer(text):
        is_visible = len(match[0]) > 1 or _affects_glyph(text, match.start())
        parts.append(escape_unprintable(text[start : match.start()]))
        parts.append(match[0] if is_visible else ascii(match[0])[1:-1])
        start = match.end()
    return "".join(parts) + escape_unprintable(text[start:])


def _affects_glyph(text: str, index: int) -> bool:
    if index == 0:
        return False
    previous, character, following = (
        text[index - 1],
        text[index],
        text[index + 1 : index + 2] or " ",
    )
    if _SELECTOR_PATTERN.match(character):
        has_variants = not previous.isascii() and unicodedata.category(previous)[0] in "LSP"
        return has_variants or bool(_KEYCAP_PATTERN.match(text, index - 1))
    if character not in (_ZWNJ, _ZWJ):
        return False
    if _VIRAMA_COMBINING_CLASS in map(unicodedata.combining, (previous, following)):
        return True
    neighbors = _find_base_character(text, index), following
    if character == _ZWJ and all(map(unicodedata.extended_pictographic, neighbors)):
        return True
    return all(map(_is_arabic_letter, neighbors))


def _find_base_character(text: str, index: int) -> str:
    """Returns the character before `index`, skipping up to three marks and skin tone modifiers."""
    for character in reversed(text[max(0, index - 4) : index]):
        if unicodedata.category(character) not in ("Mn", "Sk"):
            return character
    return " "


def _is_arabic_letter(character: str) -> bool:
    return character.isalpha() and unicodedata.bidirectional(character) == "AL"
