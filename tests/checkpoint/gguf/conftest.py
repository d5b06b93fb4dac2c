import pytest

from tests.support.checkpoints import changed, save_random
from tests.support.gguf_files import save_gguf
from tests.support.tokenisers import VOCAB, save_tokeniser


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The folder of a small Llama with a tokeniser, and with the rotary scaling that GGUF keeps as a tensor."""
    return save_tokeniser(
        save_random(changed("llama", vocab_size=VOCAB, eos_token_id=None), tmp_path_factory.mktemp("original"))
    )


@pytest.fixture(scope="session")
def converted(original, tmp_path_factory):
    """The same model's file. Tests that change it take a copy."""
    return save_gguf(original, tmp_path_factory.mktemp("converted") / "model-F32.gguf")
