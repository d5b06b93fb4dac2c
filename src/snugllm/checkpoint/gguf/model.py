"""A GGUF model's headers give its config, its tensors and its vocabulary. Nothing here reads a weight."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np
from gguf import Keys

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.gguf.architectures import read_architecture
from snugllm.checkpoint.gguf.deepseek4 import HASH_TABLE
from snugllm.checkpoint.gguf.fields import DIVISORS, Fields
from snugllm.checkpoint.gguf.files import Files
from snugllm.checkpoint.gguf.header import Header, read_header
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.tensors import EMBEDDING, restore, restore_mtp
from snugllm.checkpoint.gguf.vocabulary import GgufVocabulary
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import FLOATS, GGUF_FORMATS

_MOST_DIVISORS = 4096
_HEADERS_AT_ONCE = 8  # A model on the Hub may have dozens of parts.

_NO_MODELS = {
    "mmproj": "a vision or audio projector (mmproj)",
    "clip": "a vision or audio projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix (imatrix)",
    "controlvector": "a control vector",
}


class GgufModel:
    """This is a model in one GGUF file or in several parts. Its errors call it `origin`."""

    def __init__(self, origin: str, files: Files, parts: Sequence[str]) -> None:
        self._origin = origin
        self._files = files
        self._parts = parts
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as readers:
            headers = list(readers.map(partial(read_header, files), parts))
        self._stored = self._join(headers)
        self._metadata = Metadata(origin, {**headers[0].metadata, **self._read_divisors()}, self._stored)
        self._refuse_companions()
        fields, self._conversion = read_architecture(self._metadata)
        self._check_types()
        self.config = Config(fields | self._fields_of_tensors(), origin)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """These go by a Hugging Face checkpoint's names. Those of a model on the Hub can be read once downloaded."""
        weights = {name: tensor for name, tensor in self._stored.items() if name != DIVISORS}
        return restore(weights, self.config, self._conversion, blocks=self._metadata.get(Keys.LLM.BLOCK_COUNT, int))

    @cached_property
    def mtp_tensors(self) -> dict[str, StoredTensor]:
        """These are the layer for multi-token prediction, which `tensors` leaves out."""
        return restore_mtp(self._stored, self.config, self._conversion)

    @cached_property
    def vocabulary(self) -> GgufVocabulary:
        vocabulary = GgufVocabulary(self._metadata)
        rows = self.config.count("vocab_size")
        if len(vocabulary.tokens) > rows:
            raise self._metadata.error(f"there are {len(vocabulary.tokens):,} tokens, and embeddings for {rows:,}")
        return vocabulary

    def generation_config(self) -> Config:
        """Return the end tokens, and the settings for sampling that the file recommends."""
        sampling = self._metadata.fields(
            temperature=Keys.General.SAMPLING_TEMP,
            top_k=Keys.General.SAMPLING_TOP_K,
            top_p=Keys.General.SAMPLING_TOP_P,
            min_p=Keys.General.SAMPLING_MIN_P,
            repetition_penalty=Keys.General.SAMPLING_PENALTY_REPEAT,
        )
        return Config({"eos_token_id": self.vocabulary.end_tokens, **sampling}, self._origin)

    @property
    def is_on_disk(self) -> bool:
        return all(map(self._files.is_on_disk, self._parts))

    def _join(self, headers: Sequence[Header]) -> dict[str, StoredTensor]:
        """Return the tensors of all the parts, each of which must say that it is the part that its name says."""
        tensors: dict[str, StoredTensor] = {}
        for index, (part, header) in enumerate(zip(self._parts, headers, strict=True)):
            own = Metadata(self._files.origin(part), header.metadata)
            number = own.get(Keys.Split.LLM_KV_SPLIT_NO, int, 0) + 1
            count = own.get(Keys.Split.LLM_KV_SPLIT_COUNT, int, 0) or 1
            if (number, count) != (index + 1, len(headers)):
                raise BadInputError(
                    f"{own.origin} is part {number} of {count}, which its name does not say. Keep a model's parts in "
                    f"one folder, under names like NAME-{number:05}-of-{count:05}.gguf."
                )
            tensors |= header.tensors
        listed = sum(len(header.tensors) for header in headers)
        counts = {header.metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, listed) == listed for header in headers}
        if len(tensors) != listed or False in counts:
            raise BadInputError(f"The parts of {self._origin} do not belong together. Download or copy them all again.")
        return tensors

    def _refuse_companions(self) -> None:
        for kind in (self._metadata.get(Keys.General.TYPE, str, "model"), self._metadata.architecture):
            if kind in _NO_MODELS:
                raise BadInputError(f"{self._origin} is {_NO_MODELS[kind]}, and no model. Name the model's own file.")

    def require_own_layers(self) -> None:
        """Refuse a file that can serve only as a drafter."""
        has_first_layer = any(name.startswith("blk.0.") for name in self._stored)
        if self._metadata.has_tensor("nextn.enorm.weight") and not has_first_layer:
            raise BadInputError(
                f"{self._origin} has only the layers for multi-token prediction. Name the model's own file, "
                "and give this one as the model in --speculative-config."
            )

    def _weights(self) -> dict[str, StoredTensor]:
        """Return the stored tensors, but for tables of integers."""
        return {
            name: each for name, each in self._stored.items() if not (name.endswith(HASH_TABLE) and each.dtype == "I32")
        }

    def _check_types(self) -> None:
        for name, tensor in self._weights().items():
            if tensor.dtype not in FLOATS and tensor.dtype not in GGUF_FORMATS:
                raise BadInputError(
                    f"The tensor {name:.80} in {self._origin} is of type {tensor.dtype}, which Snug does not support. "
                    f"Use a quantisation with only these: {', '.join([*FLOATS, *GGUF_FORMATS])}."
                )

    def _fields_of_tensors(self) -> Fields:
        """Return the config's fields that only the tensors give."""
        if EMBEDDING not in self._stored:
            raise BadInputError(
                f"{self._origin} has no {EMBEDDING}, so it is no whole model. Name the model's own file."
            )
        # Most files in F16 are of models that were trained in bfloat16, whose activations may overflow float16.
        is_float32 = all(tensor.dtype == "F32" for tensor in self._weights().values())
        return {"vocab_size": self._stored[EMBEDDING].shape[0], "dtype": "float32" if is_float32 else "bfloat16"}

    def _read_divisors(self) -> dict[str, list[float]]:
        """The rotary scaling of Llama 3 and Gemma 4 is kept as a tensor, with a divisor for each frequency."""
        tensor = self._stored.get(DIVISORS)
        if tensor is None:
            return {}
        if tensor.dtype != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_DIVISORS:
            raise Metadata(self._origin, {}).error(
                f"{DIVISORS} cannot be {tensor.dtype} of the shape {list(tensor.shape)}"
            )
        part = tensor.shard.relative_to(self._files.folder).as_posix()
        return {DIVISORS: np.frombuffer(self._files.read(part, tensor.offset, tensor.size), "<f4").tolist()}
