import pytest

from mtk_assets.dataset.export import export
from mtk_assets.dataset.settings import TrainingSettings
from tests.support.corpora import put, refs, tokenize


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Films with and without sound, and recordings, most with text. Its tables are beside it."""
    root = tmp_path_factory.mktemp("corpus") / "media"
    for n in range(8):
        put(root / f"film{n}.mp4", chunks=3 + 2 * n, speech=(20 + 13 * n) * (n % 4 > 0), seed=f"film {n}")
        put(root / f"talks/talk{n}.wav", speech=10 + 7 * n)
        if n % 3:
            (root / f"film{n}.txt").write_text(f"film number {n}\n")
            (root / f"talks/talk{n}.txt").write_text(f"talk número {n}\n", encoding="utf-8")
    return root


@pytest.fixture(scope="session")
def tables(corpus):
    return tokenize(corpus)


@pytest.fixture(scope="session")
def dataset(corpus, tables):
    export(refs(tables), corpus.with_name("dataset"), TrainingSettings(val_share=0.4, max_tokens=64))
    return corpus.with_name("dataset")


@pytest.fixture(scope="session")
def without_text(corpus, tables):
    """Only a sample with no text may be split among rows."""
    export(refs(tables), corpus.with_name("ids"), TrainingSettings(val_share=0.4, max_tokens=100, text=False))
    return corpus.with_name("ids")
