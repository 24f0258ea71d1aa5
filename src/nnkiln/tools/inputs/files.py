"""Reading and writing a user's files, with errors that name them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from nnkiln.formats.files import replacing
from nnkiln.graph import InputError


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Put `subject` in front of the message of whatever goes wrong with a user's file."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from None
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}") from None


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole, or not at all."""
    with blaming(f"cannot write {str(path)!r}"), replacing(path) as stream:
        yield stream


def write_text(path: Path, text: str) -> None:
    with writing(path) as stream:
        stream.write(text.encode())
