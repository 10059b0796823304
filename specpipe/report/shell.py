"""Formats shell arguments and comments as printable characters on one line, whatever text they contain."""

import os
import shlex

from ..core.errors import UserError


class ShellSyntax(str):
    """Text that the shell must interpret, so it is not quoted."""


def quote_argument(text: str) -> str:
    """A non-printable character is escaped in dollar-single-quotes, since a terminal would interpret it."""
    if isinstance(text, ShellSyntax):
        return text
    if "\0" in text:
        raise UserError(f"a shell argument cannot contain the NUL character in {text!r:.100}")
    return shlex.quote(text) if text.isprintable() else "$'" + "".join(map(_escape_character, text)) + "'"


def _escape_character(character: str) -> str:
    if character.isprintable() and character not in "\\'!":
        return character
    return "\\n" if character == "\n" else "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


def format_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
