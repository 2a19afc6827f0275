import pytest
import torch

from altopt.cli.text import Corpus, byte_tokens, read_text

TEXT = "Où est le café?\nIci.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_unicode_form_reads_the_same(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(path, None) == TEXT


def test_another_encoding_is_read_when_named(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="cp1252")
    assert read_text(path, "cp1252") == TEXT


def test_bytes_are_numbered_among_those_that_occur():
    assert byte_tokens("cabé").tolist() == [2, 0, 1, 4, 3]


def test_held_out_tokens_are_never_trained_on():
    corpus = Corpus.split(torch.arange(20_003), batch_size=4, length=8, source="numbers")
    assert corpus.held_out.shape == (32, 8)
    assert corpus.held_out.max() > 17_000
    assert not torch.isin(corpus.held_out, corpus.train).any()
    assert torch.isin(corpus.draw(torch.Generator()), corpus.train).all()
