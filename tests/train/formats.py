"""Writes files whose formats need libraries that the GPU tests can do without."""

import io
import json

import pyarrow
import pyarrow.parquet
import sentencepiece

from tests.train.support import PROSE, written


def stored(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    return written(path, "".join(json.dumps(row) + "\n" for row in rows))


def save_pieces(folder, settings=None, **rules):
    """A real SentencePiece model, by Llama's rules unless others are given, with no tokenizer.json."""
    llamas = {"model_type": "bpe", "byte_fallback": True, "split_digits": True}
    llamas |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(model := io.BytesIO()),
        vocab_size=600,
        num_threads=1,
        minloglevel=2,
        **llamas | rules,
    )
    folder.mkdir(exist_ok=True)
    written(folder / "tokenizer.model", model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer"} | (settings or {})
    written(folder / "tokenizer_config.json", json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
