import gzip
import json
import os
import tracemalloc
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers.processors import TemplateProcessing

from drawbar.train import rows
from drawbar.train.rows import find_files
from drawbar.train.text import encode_documents
from drawbar.train.tokenizer import load_tokenizer
from drawbar.train.tokenizing import Tokenizing
from tests.train.support import PROSE, corpus_of, fatal, jsonl, save_tokenizer, written

TEXT = "First line\n\nΔεύτερη γραμμή 日本語 עברית 🙂\u2028<0x41>\n  indented\n"
TEXTS = ["one", "två\nrader", "三\u2028"]
ROWS = jsonl({"text": text, "id": 1} for text in TEXTS)
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False)
BOM = "\ufeff"


@pytest.fixture(scope="module")
def tokenizer_folders(tmp_path_factory):
    return {
        style: save_tokenizer(tmp_path_factory.mktemp(style), style) for style in ("bytelevel", "metaspace")
    }


def parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.txt", TEXT),
        ("crlf.txt", TEXT.replace("\n", "\r\n")),
        ("cr.txt", TEXT.replace("\n", "\r")),
        ("bom.txt", BOM + TEXT),
        ("joined.txt", BOM + TEXT.replace("  indented", BOM + "  indented")),
        ("unended.txt", TEXT[:-1]),
        ("blank-around.txt", "\n\r\n" + TEXT + "\n" * 200_000),
        ("no [suffix]", TEXT),
        ("zipped.TXT.GZ", gzip.compress((BOM + TEXT).encode())),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_text_file_gives_the_same_tokens_however_it_was_saved(tmp_path, name, content):
    assert corpus_of(written(tmp_path / name, content)).tokens.tobytes() == TEXT.encode() + b"\0"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", ROWS),
        ("windows.jsonl", BOM + ROWS.replace("\n", "\r\n")),
        ("blank.jsonl", "\n" + ROWS.replace("\n", "\n \t\n")),
        ("unended.json", ROWS[:-1]),
        ("joined.ndjson", BOM + ROWS.replace("\n", "\n" + BOM)),
        ("empty-row.jsonl", '{"text": ""}\n' + ROWS),
        ("escaped.jsonl", ROWS.replace("å", "\\u00e5")),
        ("zipped.jsonl.gz", gzip.compress(ROWS.encode())),
        ("array.json", ARRAY),
        ("windows.json", BOM + "\r\n" + ARRAY.replace("\n", "\r\n")),
        ("one-line.json.gz", gzip.compress(ARRAY.replace("\n", "").encode())),
        ("joined.json", f"\n{BOM}[]\n{BOM}{ARRAY}[ ]"),
        ("rows.parquet", None),
    ],
    ids=lambda value: value if value and len(value) < 20 else "",
)
def test_rows_give_the_same_tokens_however_they_were_saved(tmp_path, name, content):
    path = written(tmp_path / name, content) if content else parquet(tmp_path / name, text=TEXTS)
    assert corpus_of(path).tokens.tobytes() == "".join(text + "\0" for text in TEXTS).encode()


@pytest.mark.parametrize("style", ["bytelevel", "metaspace"])
@pytest.mark.parametrize("text", [PROSE * 2, PROSE.replace("\n", " ") * 2], ids=["lines", "one huge line"])
def test_a_long_text_gives_the_tokens_of_the_uncut_text(tmp_path, tokenizer_folders, style, text):
    text, folder = text.strip() + "\n", tokenizer_folders[style]
    path = written(tmp_path / "long.txt", text.replace("\n", "\r\n"))
    tokenizer = load_tokenizer(folder)
    assert corpus_of(path, tokenizer=folder).tokens.tolist() == [
        *tokenizer.encode(text),
        tokenizer.eos_token_id,
    ]


def test_a_huge_line_with_no_spaces_loses_nothing(tmp_path, tokenizer_folders):
    text, folder = "語the🙂" * 20_000 + "\n", tokenizer_folders["bytelevel"]
    tokens = corpus_of(written(tmp_path / "line.txt", text), tokenizer=folder).tokens
    assert load_tokenizer(folder).decode(tokens[:-1].tolist()) == text


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", ROWS + '\n{"text": "cut', "line 5: not a JSON object"),
        ("a.jsonl", ROWS + '{"body": "x"}', "line 4: no field 'text'; the fields are 'body'"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' must be text, not null"),
        ("a.jsonl", '{"text": 7}', "line 1: 'text' must be text, not int"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: 'text' holds half"),
        ("a.jsonl", '{"a":' * 100_000, "line 1: not a JSON object"),
        ("a.jsonl", '"text"', "line 1: each line must be one JSON object"),
        ("a.jsonl", ROWS + '[{"text": "x"}]', "line 4: each line must be one JSON object"),
        ("a.json", '[{"text": "x"},\n{"body": "x"}]', "line 2, item 2: no field 'text'"),
        ("a.json", ARRAY.replace('"två', "två"), "line 5, item 2: not valid JSON (Expecting value: line 6)"),
        ("a.json", ARRAY[:-7], "line 8, item 3: not valid JSON (Unterminated string"),
        ("a.json", ARRAY[:-2], "line 10: the file ends within its array"),
        ("a.json", ARRAY.replace("},", "}"), "line 5: a comma or ] must follow item 1"),
        ("a.json", '[{"text": "x"},\n]', "line 2: the array ends with a comma"),
        ("a.json", '["text"]', "line 1: item 1 is not an object"),
        ("a.json", f"{ARRAY}\n{ROWS}", "line 12: something other than an array follows"),
        ("a.json", "[" + '{"a":' * 100_000, "line 1, item 1: not valid JSON"),
        ("a.json", b"[" + b"\n" * 70_000 + b'{"text": "\xe5"}]', "line 70001: not UTF-8"),
        ("a.jsonl", ROWS.encode() + b'{"text": "\xe5"}', "line 4: not UTF-8"),
        ("a.txt", b"line\r\n" * 30_000 + b"sm\xf6r\n", "line 30001: not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "line 1: not UTF-8 text: it holds a NUL"),
        ("a.jsonl.zst", "packed", ".zst files are not read"),
        ("a.tar.gz", gzip.compress(b"packed"), ".tar files are not read"),
        ("a.jsonl.gz", gzip.compress(ROWS.encode())[:-9], "not a whole gzip file"),
        ("a.txt.gz", "plain", "not a whole gzip file"),
        ("a.parquet", "plain", "not a readable Parquet file"),
        ("a.csv", "text\nx\n", "tables are not read"),
    ],
    ids=lambda value: "",
)
def test_a_bad_file_is_named_with_its_line_and_leaves_no_tokens(tmp_path, name, content, expected):
    path = written(tmp_path / name, content)
    message = fatal("BadData", corpus_of, written(tmp_path / "good.txt", TEXT), path)
    assert message.startswith(str(path)) and expected in message
    assert not [entry for entry in (tmp_path / ".cache").iterdir() if entry.is_dir()]


def test_a_bad_parquet_row_or_column_is_named(tmp_path):
    path = parquet(tmp_path / "a.parquet", body=["x"] * 300 + [None])
    assert fatal("BadData", corpus_of, path) == f"{path}: no field 'text'; the fields are 'body'"
    assert fatal("BadData", corpus_of, path, textField="body").startswith(f"{path}, row 301: ")


def test_a_parquet_value_that_python_cannot_hold_is_bad_data(tmp_path):
    path = parquet(tmp_path / "a.parquet", text=pyarrow.array([2**62], pyarrow.timestamp("ms")))
    assert fatal("BadData", corpus_of, path).startswith(f"{path}, row 1: 'text' cannot be read (")


def test_a_parquet_row_that_is_not_utf_8_is_named(tmp_path):
    texts = pyarrow.array([b"x"] * 300 + [b"caf\xe9"]).view(pyarrow.string())
    path = parquet(tmp_path / "a.parquet", text=texts)
    assert fatal("BadData", corpus_of, path).startswith(f"{path}, row 301: 'text' cannot be read ('utf-8'")


def test_every_pattern_must_match_a_file(tmp_path):
    good = written(tmp_path / "a.txt", TEXT)
    assert f"{tmp_path}/*.jsonl matches no file" in fatal(
        "DataNotFound", corpus_of, good, tmp_path / "*.jsonl"
    )
    assert f"try {tmp_path}/*" in fatal("DataNotFound", corpus_of, good, tmp_path)


@pytest.mark.parametrize("pattern", ["a\0b", "a\0b/*", "a\ud800b", "a\ud800b/*/c"], ids=ascii)
def test_a_pattern_that_no_file_could_match_matches_none(tmp_path, pattern):
    assert "matches no file" in fatal("DataNotFound", find_files, [f"{tmp_path}/{pattern}"])


def test_files_with_no_text_are_refused(tmp_path):
    fatal("TooLittleData", corpus_of, written(tmp_path / "a.txt", BOM + "\n\n"))


def test_an_empty_file_among_others_is_named(tmp_path, caplog):
    files = [
        written(tmp_path / name, text) for name, text in [("a.jsonl", ROWS), ("b.jsonl", ""), ("c", "\n")]
    ]
    corpus_of(*files)
    assert caplog.messages == [f"{path} holds no text" for path in files[1:]]


def test_files_are_read_once_each_by_pattern_and_then_by_name(tmp_path):
    for name in "cab":
        written(tmp_path / f"{name}.txt", name)
    assert corpus_of(tmp_path / "c.txt", tmp_path / "*.txt").tokens.tobytes() == b"c\n\0a\n\0b\n\0"


def test_tokens_are_reused_until_the_file_changes(tmp_path):
    path = written(tmp_path / "a.txt", "old")
    corpus_of(path)
    stamp = path.stat().st_mtime_ns
    written(path, "new")
    os.utime(path, ns=(stamp, stamp))
    assert corpus_of(path).tokens.tobytes() == b"old\n\0"
    os.utime(path, ns=(stamp, stamp + 10**9))
    assert corpus_of(path).tokens.tobytes() == b"new\n\0"


@pytest.mark.parametrize("name", ["one-line.txt", "rows.jsonl", "one-line.json"])
def test_ten_times_the_corpus_allocates_no_more(tmp_path, name, monkeypatch):
    monkeypatch.setattr("drawbar.train.spread.usable_cores", lambda: 1)  # other processes are not traced
    monkeypatch.setattr("drawbar.train.text._BATCH", 1 << 14)
    monkeypatch.setattr("drawbar.train.rows._BLOCK", 1 << 14)
    unit = "word " * 200 if name.endswith(".txt") else jsonl([{"text": "word " * 200}])
    corpus_of(written(tmp_path / "imports.txt", TEXT))
    peaks = []
    for repeats in (100, 1000):
        array = json.dumps([{"text": "word " * 200}] * repeats)
        path = written(tmp_path / f"{repeats}-{name}", array if name.endswith(".json") else unit * repeats)
        tracemalloc.start()
        assert len(corpus_of(path).tokens) > 1000 * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    written(tmp_path / "config.json", '{"model_type": "gpt2"}')
    fatal("BadTokenizer", load_tokenizer, tmp_path)


def test_documents_are_encoded_one_by_one():
    tokenizer = load_tokenizer(None)
    assert list(encode_documents(tokenizer, [["ab"], ["c"]])) == [[97, 98, 0], [99, 0]]
    assert not list(encode_documents(tokenizer, []))


@pytest.mark.parametrize(
    ("form", "opening"), [("<a> <b> $A", [1, 2]), ("<a> $A <b>", [1]), ("$A <a> <b>", [])]
)
def test_a_document_starts_as_its_tokenizer_starts_a_text(form, opening):
    tokenizer = load_tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=form, special_tokens=[("<a>", 1), ("<b>", 2)]
    )
    assert list(encode_documents(tokenizer, [["xy"]])) == [[*opening, 120, 121, 0]]


def test_a_tokenizer_is_not_blamed_for_a_lack_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "drawbar.train.tokenizer.AutoTokenizer.from_pretrained", Mock(side_effect=MemoryError)
    )
    with pytest.raises(MemoryError):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("style", ["bytelevel", "metaspace"])
@pytest.mark.parametrize(
    "text", ["\n".join(PROSE.split() * 3), "语言<|end|>" * 9000], ids=["lines", "special tokens"]
)
def test_a_text_with_no_spaces_gives_the_tokens_of_the_uncut_text(tokenizer_folders, style, text):
    tokenizer = load_tokenizer(tokenizer_folders[style])
    pieces = list(encode_documents(tokenizer, [[text]]))
    assert len(pieces) > 2
    assert [token for piece in pieces for token in piece] == [*tokenizer.encode(text), tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "git lfs pull"),
        ("a.feather", b"ARROW1\0\0", "Arrow and Feather files are not read"),
        ("a.json", '{"text": {"0": "one", "1": "two"}}', 'orient="records"'),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_explained(tmp_path, name, content, expected):
    assert expected in fatal("BadData", corpus_of, written(tmp_path / name, content))


def test_parquet_under_another_name_is_explained(tmp_path):
    assert "must end in .parquet" in fatal("BadData", corpus_of, parquet(tmp_path / "a.pq", text=TEXTS))


def test_rows_that_would_be_learned_as_plain_text_are_warned_of(tmp_path, caplog):
    rows = [written(tmp_path / name, BOM + ROWS) for name in ("b.jsonl.txt", "c.jl")]
    corpus_of(written(tmp_path / "a.txt", "{not JSON}\n"), *rows)
    (warning,) = caplog.messages
    assert "b.jsonl.txt looks like JSON Lines, and so do 1 more" in warning


def test_a_tokenizer_that_cannot_end_a_document_is_warned_of(tmp_path, caplog, monkeypatch):
    tokenizer = load_tokenizer(None)
    tokenizer.eos_token = None
    monkeypatch.setattr("drawbar.train.corpus.load_tokenizer", lambda _: tokenizer)
    assert corpus_of(written(tmp_path / "a.txt", "one")).tokens.tobytes() == b"one\n"
    assert "nothing marks where a document ends" in caplog.text


def test_a_parquet_page_that_fails_its_checksum_is_bad_data(tmp_path):
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"text": ["the dose is 10 mg"]})
    pyarrow.parquet.write_table(table, path, compression="none", write_page_checksum=True)
    written(path, path.read_bytes().replace(b"10 mg", b"90 mg", 1))
    assert "checksum" in fatal("BadData", corpus_of, path)


def test_large_parquet_rows_are_decoded_a_few_at_a_time(tmp_path, monkeypatch):
    texts = [str(number) * 300_000 for number in range(10)] * 2
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet", row_group_size=10)
    monkeypatch.setattr(rows, "_decoded", decoded := Mock(wraps=rows._decoded))
    assert [text for _, text in rows.field_values(tmp_path / "a.parquet", "text")] == texts
    assert max(call.args[0].num_rows for call in decoded.call_args_list) < 5


@pytest.mark.parametrize("name", ["tokens", "corpus.json", "sizes.json"])
def test_tokens_that_were_cut_short_in_the_cache_are_made_again(tmp_path, caplog, name):
    path = written(tmp_path / "a.txt", TEXT)
    os.truncate(corpus_of(path).folder / name, 10)
    assert corpus_of(path).tokens.tobytes() == TEXT.encode() + b"\0"
    assert "is damaged, and is made again" in caplog.text


def test_tokens_of_an_earlier_release_are_used_unless_a_file_is_gone(tmp_path, caplog):
    path = written(tmp_path / "a.txt", TEXT)
    folder = corpus_of(path).folder
    for name in ("sizes.json", "warnings.json"):
        (folder / name).unlink()
    corpus_of(path)
    assert not caplog.messages
    (folder / "tokens").unlink()
    assert corpus_of(path).tokens.tobytes() == TEXT.encode() + b"\0"


def test_a_file_that_is_written_anew_during_the_tokenizing_leaves_no_tokens(tmp_path, monkeypatch):
    path, write = written(tmp_path / "a.txt", TEXT), Tokenizing.write_whole

    def while_it_is_copied(*arguments):
        written(path, TEXT[:5])
        write(*arguments)

    monkeypatch.setattr(Tokenizing, "write_whole", while_it_is_copied)
    with pytest.raises(RuntimeError, match=r"a\.txt changed while"):
        corpus_of(path)
    assert not list(tmp_path.rglob("corpus.json"))


def while_tokenizing(monkeypatch, happen):
    write = Tokenizing.write_whole
    monkeypatch.setattr(Tokenizing, "write_whole", lambda *arguments: (write(*arguments), happen()))


def test_a_file_that_grows_during_the_tokenizing_is_trained_on_with_a_warning(tmp_path, monkeypatch, caplog):
    path = written(tmp_path / "a.txt", TEXT)
    while_tokenizing(monkeypatch, lambda: written(path, TEXT * 2))
    assert corpus_of(path).tokens.tobytes() == TEXT.encode() + b"\0"
    assert "a.txt grew while" in caplog.text


def test_a_tokenizer_that_is_edited_during_the_tokenizing_leaves_no_tokens(tmp_path, monkeypatch):
    path, folder = written(tmp_path / "a.txt", TEXT), save_tokenizer(tmp_path / "tokenizer")
    while_tokenizing(monkeypatch, lambda: written(folder / "chat_template.jinja", "{{ messages }}"))
    with pytest.raises(RuntimeError, match=r"the tokenizer in .* changed"):
        corpus_of(path, tokenizer=folder)
    assert not list(tmp_path.rglob("corpus.json"))


def test_a_log_beside_the_tokenizer_may_change_during_the_tokenizing(tmp_path, monkeypatch):
    path, folder = written(tmp_path / "a.txt", PROSE), save_tokenizer(tmp_path / "tokenizer")
    while_tokenizing(monkeypatch, lambda: written(folder / "log.txt", "tokenizing"))
    assert corpus_of(path, tokenizer=folder).tokens[:-1].tolist() == load_tokenizer(folder).encode(PROSE)


def test_git_and_a_dead_link_beside_a_tokenizer_do_not_renew_the_tokens(tmp_path):
    path, folder = written(tmp_path / "a.txt", TEXT), save_tokenizer(tmp_path / "tokenizer")
    first = corpus_of(path, tokenizer=folder).folder
    (folder / ".git").mkdir()
    (folder / "old.bin").symlink_to("gone")
    assert corpus_of(path, tokenizer=folder).folder == first
