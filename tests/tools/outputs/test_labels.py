import pytest

from nnkiln.graph import InputError
from nnkiln.tools.outputs.labels import parse_labels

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
        PLAIN.encode("utf-16-le"),
        PLAIN.replace("\n", "\r").encode(),
        ("\n" + PLAIN.replace("\n", " \t\n\n")).encode(),
        "0 cat\n1 dog, hound\n2 émeu".encode(),
        "1 cat\n2 dog, hound\n3 émeu".encode(),
        "3 émeu\n1 cat\n2 dog, hound".encode(),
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
        pytest.param(b"a\n" * 1000, 1001, dict(enumerate(["background", *"a" * 1000])), "background", id="ImageNet"),
        (b"__background__\na\nb", 2, {0: "a", 1: "b"}, "no class for"),
        (b"0 background\n1 a\n2 b", 2, {0: "a", 1: "b"}, "no class for"),
        (b"1 a\n2 b", 3, {1: "a", 2: "b"}, "no label for class 0"),
        (b"a\n---\nb", 3, {0: "a", 1: "---", 2: "b"}, None),
        (b"0 cats\n1 dogs", 2, {0: "cats", 1: "dogs"}, None),
        (b"0 a\n7 b", 9, {0: "a", 7: "b"}, None),
        (b"a\n\nb", 3, {0: "a", 1: "", 2: "b"}, None),
        (b"a\n\nb\n\n", None, {0: "a", 1: "", 2: "b"}, None),
        (b"0\n1\n2", 3, {0: "0", 1: "1", 2: "2"}, None),
        (b'"\n,\n{', 3, {0: '"', 1: ",", 2: "{"}, None),
        (b"0  person\n1  bicycle\n4  airplane", 5, {0: "person", 1: "bicycle", 4: "airplane"}, None),
        (b"[PAD]\n[UNK]\n-", 3, {0: "[PAD]", 1: "[UNK]", 2: "-"}, None),
        (b"label\nname\nid", 3, {0: "label", 1: "name", 2: "id"}, None),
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
        (b"a\nb", "2 label.*if class 0 is a background"),
        (b"0 a\n1 b", "2 label"),
        (PLAIN.encode("latin-1"), "line 3 is not UTF-8"),
        (b"abc\0\nb\nc", "not text"),
        (b'["a", "b",\n"c"\n', "not valid JSON"),
        (b'{"cat": "a",\n"dog": "b",\n"emu": "c"}', "no list of names"),
        (b'{"cat": 0, "dog": 0, "emu": 1}', "class 0 twice"),
        (b"names: [a,\nb,\nc", "not valid YAML"),
        (b"item {\n id: 1 name: 'a'\n}", "pbtxt"),
        (b"index,name\n0,a\nx,b\n2,c", "'x', which is no class number"),
        (b'{"0": "a", "7": "b"}', "classes 0 to 7, but the model has 3"),
        (b"<html>\n<p>404\n</html>", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid x\nsize 1", "Git LFS"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused(contents, message):
    with pytest.raises(InputError, match=message):
        parse_labels(contents, 3)


@pytest.mark.parametrize(
    "text",
    [
        "1 star|2 stars|3 stars|4 stars|5 stars",
        "0 fingers|1 finger|2 fingers",
        "1 person|2 people|3 or more",
        "0 to 1|1 to 2|2 and up",
        "2 weeks|1 day",
        "1 Stern|2 Sterne|3 Sterne",
        "1 star (bad)|2 stars (fair)|3 stars (good)",
    ],
)
def test_a_number_that_is_part_of_the_name_stays(text):
    names = text.split("|")
    assert parse_labels("\n".join(names).encode(), len(names)) == (dict(enumerate(names)), [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '["cat", "dog, hound", "émeu"]'),
        ("a.json", '{"2": "émeu", "0": "cat", "1": "dog, hound"}'),
        ("a.json", '{"émeu": 2, "cat": 0, "dog, hound": 1}'),
        ("a.json", '{"0": ["n01", "cat"], "1": ["n02", "dog, hound"], "2": ["n03", "émeu"]}'),
        ("config.json", '{"architectures": ["Vit"], "id2label": {"0": "cat", "1": "dog, hound", "2": "émeu"}}'),
        ("a.json", '[{"id": 2, "name": "émeu"}, {"id": 0, "name": "cat"}, {"id": 1, "name": "dog, hound"}]'),
        ("a.txt", "{0: 'cat',\n 1: 'dog, hound',\n 2: 'émeu'}"),
        ("a.yaml", "- cat\n- dog, hound\n- émeu"),
        ("a.txt", "- cat\n- dog, hound\n- émeu"),
        ("data.yaml", "path: ../pets\nnc: 3\nnames: [cat, 'dog, hound', émeu]"),
        ("a.txt", "path: ../pets\nnc: 3\nnames: [cat, 'dog, hound', émeu]"),
        (
            "metadata.yml",
            "imgsz:\n- 640\nnames:\n  0: cat\n  1: dog, hound  # any\n  2: émeu\nargs:\n  half: false",
        ),
        ("a.yaml", "émeu: 2\ncat: 0\ndog, hound: 1"),
        ("map.csv", 'index,mid,display_name\n0,/m/01,cat\n1,/m/02,"dog, hound"\n2,/m/03,émeu'),
        ("map.txt", 'index,mid,display_name\n0,/m/01,cat\n1,/m/02,"dog, hound"\n2,/m/03,émeu'),
        ("a.csv", "Pets\n\nName;ID\némeu;2\ncat;0\ndog, hound;1"),
        ("a.csv", 'ClassId,SignName\n0,cat\n1,"dog, hound"\n2,émeu'),
        ("a.csv", 'Nummer,Tier\n0,cat\n1,"dog, hound"\n2,émeu'),
        ("a.csv", ',label\n0,cat\n1,"dog, hound"\n2,émeu'),
        ("a.csv", ',0\n0,cat\n1,"dog, hound"\n2,émeu'),
        ("a.csv", 'label\ncat\n"dog, hound"\némeu'),
        ("a.csv", 'émeu,2\ncat,0\n"dog, hound",1'),
        ("a.csv", 'cat,"dog, hound",émeu'),
        ("a.csv", PLAIN),
        ("a.csv", PLAIN.replace("\n", ";;\n")),
        ("a.csv", '0,cat,check this\n1,"dog, hound",\n2,émeu,rare'),
        ("a.csv", "0,cat\n1,dog, hound,check this\n2,émeu"),
        ("a.csv", "0, cat\n1, dog, hound\n2, émeu"),
        ("a.csv", "cat;\ndog, hound;check this\némeu;"),
        ("a.csv", '0,/m/01,cat\n1,/m/0bt,"dog, hound"\n2,/m/03,émeu'),
        ("a.csv", 'n01,cat\nn02,"dog, hound"\nn03,émeu'),
        ("a.csv", 'name,count\ncat,120\n"dog, hound",45\némeu,7'),
        ("a.txt", "---\n- cat\n- dog, hound\n- émeu"),
        ("a.tsv", "id\tname\n0\tcat\n1\tdog, hound\n2\témeu"),
    ],
)
def test_json_yaml_and_tables(name, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert parse_labels(text.encode(encoding), 3, name) == (PETS, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",,\n,,", "empty"),
        ("O,cat\n1,dog\n2,emu", "'O', which is no class number"),
        ("0,cat,small\n1,dog,large\n2,emu,rare", "either 'cat' or 'small'"),
        ("name,count\ncat,3\ndog,1\nemu,2", "'count' may hold class numbers"),
    ],
)
def test_a_table_with_two_readings_or_none_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_labels(text.encode(), 3, "a.csv")


def test_yaml_keeps_the_words_that_it_could_take_for_other_things():
    assert list(parse_labels(b"[yes, no, on, null, 1.10]", 5, "a.yaml")[0].values()) == [
        "yes",
        "no",
        "on",
        "null",
        "1.10",
    ]


@pytest.mark.parametrize("contents", [b"0 a\n1 b\n2 c", b"0 a\n7 b", b'{"0": "a", "1": "b"}'])
def test_numbered_labels_of_a_smaller_model_are_refused(contents):
    with pytest.raises(InputError, match="the model has 1000 classes"):
        parse_labels(contents, 1000)
