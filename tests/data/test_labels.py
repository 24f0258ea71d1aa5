import pytest

from nnkiln.data.labels import parse_labels
from nnkiln.graph import InputError

PETS = {0: "cat", 1: "dog, hound", 2: "émeu"}
PLAIN = "cat\ndog, hound\némeu\n"


@pytest.mark.parametrize(
    "contents",
    [
        PLAIN.encode(),
        PLAIN.strip().encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        PLAIN.replace("\n", "\r").encode(),
        ("\n" + PLAIN.replace("\n", " \t\n\n")).encode(),
        "0 cat\n1 dog, hound\n2 émeu".encode(),
        " 1. cat\n 2. dog, hound\n 3. émeu".encode(),
        "2:émeu\n0:cat\n1: dog, hound".encode(),
        "0,cat\n\n1,dog, hound\n2,émeu".encode(),
        '0,cat,\n1,"dog, hound",\n2,émeu,'.encode(),
        '"0";"cat"\n"1";"dog, hound"\n"2";"émeu"'.encode(),
        'cat\n"dog, hound"\némeu'.encode(),
        "0\tcat\n1\tdog, hound\n2\témeu".encode(),
    ],
)
def test_ways_to_save_the_same_labels(contents):
    assert parse_labels(contents, 3) == (PETS, [])


@pytest.mark.parametrize(
    ("contents", "classes", "labels", "note"),
    [
        (b"a\nb", 3, {0: "background", 1: "a", 2: "b"}, "background"),
        (b"0 a\n1 b", 3, {0: "background", 1: "a", 2: "b"}, "background"),
        (b"__background__\na\nb", 2, {0: "a", 1: "b"}, "no class for"),
        (b"0 background\n1 a\n2 b", 2, {0: "a", 1: "b"}, "no class for"),
        (b"1 a\n2 b", 3, {1: "a", 2: "b"}, None),
        (b"0 a\n7 b", 9, {0: "a", 7: "b"}, None),
        (b"a\n\nb", 3, {0: "a", 1: "", 2: "b"}, None),
        (b"a\n\nb\n\n", None, {0: "a", 1: "", 2: "b"}, None),
        (b"0\n1\n2", 3, {0: "0", 1: "1", 2: "2"}, None),
        (b'"\n,\n{', 3, {0: '"', 1: ",", 2: "{"}, None),
        (b"1 euro\n2 euros\n5 euros", 3, {0: "1 euro", 1: "2 euros", 2: "5 euros"}, None),
    ],
)
def test_the_number_of_classes_settles_the_reading(contents, classes, labels, note):
    found, notes = parse_labels(contents, classes)
    assert found == labels
    assert [note in text for text in notes] == ([True] if note else [])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (b"a", "1 label.s., but the model has 3 classes"),
        (b"title\na\nb\nc", "4 label"),
        (b"background\na", "2 label"),
        (PLAIN.encode("latin-1"), "line 3 is not UTF-8"),
        (b"a\0\n\0b\0\n\0c\0", "byte order mark"),
        (b"{0: 'a',\n 1: 'b',\n 2: 'c'}", "a dictionary.*one label a line"),
        (b'["a", "b", "c"]', "JSON.*one label a line"),
        (b"<html>\n<p>404\n</html>", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid x\nsize 1", "Git LFS"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused(contents, message):
    with pytest.raises(InputError, match=message):
        parse_labels(contents, 3)
