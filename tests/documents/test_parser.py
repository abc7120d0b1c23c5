import pytest

from evaluator.documents.errors import InputError
from evaluator.documents.parser import parse_json, parse_yaml, read_json, read_yaml
from evaluator.documents.storage import Format, atomic_file


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("8e6", 8_000_000),
        ("8E+6", 8_000_000),
        ("8.0e6", 8_000_000),
        ("8_000_000", 8_000_000),
        ("5e-4", 0.0005),
        ("-.5", -0.5),
        ("8.0", 8.0),
        ("010", 10),
        ("'8e6'", "8e6"),
        ("2020-12-01", "2020-12-01"),
        ("True", True),
        ("~", None),
    ],
)
def test_scalars_parse_to_the_intended_type(text, value):
    read = parse_yaml(f"key: {text}", "f").data["key"]
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "file"
    path.write_text("# é\na:\n  b: 1\n", encoding=encoding, newline=newline)
    assert read_yaml(path).data == {"a": {"b": 1}}
    assert read_yaml(path).where("a", "b") == f"{path}:3"
    path.write_text('{\n"a": "é"}', encoding=encoding, newline=newline)
    assert read_json(path).data == {"a": "é"}


def test_explicit_keys_override_merged_keys_and_both_keep_their_lines():
    document = parse_yaml("base: &base\n  a: 1\n  b: 2\nmine:\n  b: 3\n  <<: *base\n", "f")
    assert document.data["mine"] == {"a": 1, "b": 3}
    assert [document.where("mine", key) for key in "ab"] == ["f:2", "f:5"]


def test_changing_one_use_of_an_anchor_does_not_change_the_other():
    document = parse_yaml("a: &x {k: 1}\nb: *x", "f").replacing(["b", "k"], 2, "flag")
    assert document.data == {"a": {"k": 1}, "b": {"k": 2}}
    assert document.where("b", "k") == "flag"


def test_a_key_may_repeat_only_with_the_same_value():
    assert parse_yaml("a: x\na: 'x'", "f").data == {"a": "x"}
    with pytest.raises(InputError, match="f:3: 'a' has a different value at f:1"):
        parse_yaml("a: 1\nb: 2\na: 3", "f")


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n c: 2", "f:3: not YAML"),
        ("a:\n\tb: 1", "f:2: .*spaces, not tabs"),
        ("a:\n  b:\xa01\n  c: 2".encode(), "f:3: .*Line 2 has a no-break space"),
        ("a: 1  # Or\xa02.\n b: 2", "f:2: .*Check the indentation"),
        ("a: *nowhere", "f:1: .*undefined alias"),
        ("a: !!python/name:os.getcwd ''", "f:1: the tag"),
        ("a: &a [*a]", "contains itself"),
        (BOMB, "aliases expanded"),
        ("[" * 5000, "f: more than .* 32 levels"),
        ("[" * 40 + "}", "f: more than .* 32 levels"),  # Raised before the syntax error is read.
        pytest.param("- 1\n" * 50_001 + "}", "f: more than 50,000 values", id="long"),
        (b"a: \xe9", "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml_is_refused_with_its_location(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text, "f")


def test_bad_json_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.json").write_text('{\n"a": 1\n"b": 2}')
    with pytest.raises(InputError, match=r"a\.json:3: not JSON"):
        read_json(tmp_path / "a.json")


@pytest.mark.parametrize("parse", [parse_yaml, parse_json])
def test_yaml_and_json_have_the_same_nesting_limit(parse):
    def nested(levels):
        return b'{"a": [' * (levels // 2) + b"1" + b"]}" * (levels // 2)

    assert parse(nested(32), "f").data["a"]
    for levels in (34, 5000):
        with pytest.raises(InputError, match="32 levels"):
            parse(nested(levels), "f")


def test_json_with_too_many_values_is_refused():
    with pytest.raises(InputError, match="f: more than 50,000 values"):
        parse_json(str([0] * 50_000).encode(), "f")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_file(path) as file:
        file.write(b"half")
        raise OSError("disk full")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_stored_file_opens_in_later_versions_but_not_in_earlier_ones(tmp_path):
    path = tmp_path / "file.json"
    Format("thing", 2).write(path, {"a": 1})
    assert Format("thing", 3).read(path) == {"a": 1}
    with pytest.raises(InputError, match=r"version 2 .* Upgrade"):
        Format("thing", 1).read(path)
    with pytest.raises(InputError, match="not a rollout file"):
        Format("rollout", 2).read(path)
