"""The gated delta rule is linear attention whose state learns to map each key to its value.

Each value head has a state S of [key width, value width]. For a token's query q, key k and value v, it computes

    S = decay * S
    S = S + k (beta * (v - Sᵀk))ᵀ
    o = Sᵀq

The decay is one number for a head, as in Gated DeltaNet, or one for each row of S, as in Kimi Delta Attention.
`decode.py` has this recurrent form in Triton, `drafted.py` has it for rows with drafts, and `chunked.py` has the form
for prompts.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.launch import Launcher
from snugllm.kernels.norm import rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.recurrent import chunked, decode, drafted
from snugllm.kernels.recurrent.convolution import Convolution, unit_length
from snugllm.kernels.recurrent.gates import log_decays, norm_and_gate
from snugllm.kernels.recurrent.spans import SpanPiece, SpanTable


@dataclass
class DeltaRule(Operation[Tensor]):
    """It takes a block from its projections to the input of its output projection, and advances the spans' states.

    Queries, keys and values are convolved first, and what is read is normalised and gated. A span that starts at
    position 0 ignores what its slot holds. Each key head serves a group of value heads, which are its *members*.
    Checkpoints order their projections' rows in several ways, so the inputs are views of [tokens, key heads, members,
    width], in which only the last two dimensions are contiguous.

    A state cannot give a token back. So rows with drafts are taken twice: first whole, leaving their slots as they
    were, and then as far as they were accepted, leaving no result.
    """

    queries: Convolution
    keys: Convolution
    values: Convolution
    betas: Tensor  # before their sigmoid, with a width of 1
    decays: Tensor  # as `log_decays` takes them, with a width of 1 or the keys'
    gates: Tensor  # before their SiLU or sigmoid, with the values' width
    decay_bias: Tensor  # [value heads * the decays' width] float32
    log_rates: Tensor  # [value heads] float32
    gain: Tensor  # [value width] float32
    eps: float
    states: Tensor  # [slots, value heads, key width, value width] float32
    saved_states: Tensor | None  # the same for snapshots
    spans: SpanTable
    has_prompts: bool
    interleaved: int = 1  # In the result, the members of this many neighbouring key heads take turns.
    least_log_decay: float | None = None
    sigmoid_gates: bool = False
    width: int = 1  # of a decode's row, with its drafts
    accepted_lengths: Tensor | None = None  # [rows] of the requests, when rows with drafts are taken the second time

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        _, heads, _, width = self.states.shape
        return self.gates.new_empty(len(self.gates) if self.accepted_lengths is None else 0, heads, width)

    @property
    def keeps_states(self) -> bool:
        return self.width == 1 or self.accepted_lengths is not None

    def reference(self, out: Tensor) -> None:
        opening = torch.sigmoid if self.sigmoid_gates else torch.nn.functional.silu
        for piece in self.spans.pieces(self.accepted_lengths):
            read = self._read(piece)
            if self.accepted_lengths is not None:
                continue
            gates = opening(self.gates[piece.tokens].flatten(1, 2).float())
            result = rms_norm(read, self.gain, self.eps).mul_(gates)
            groups = result.unflatten(1, (-1, self.interleaved, self.gates.shape[2]))
            out[piece.tokens] = groups.transpose(2, 3).flatten(1, 3)

    def _read(self, piece: SpanPiece) -> Tensor:
        """Take a piece's tokens through its state, and return what their queries read."""
        members = self.gates.shape[2]
        keeps = self.keeps_states
        state = self.states[piece.slot] if keeps else self.states[piece.slot].clone()
        key_width = state.shape[1]
        queries = (
            unit_length(self.queries.of_piece(piece, keeps)).mul_(key_width**-0.5).repeat_interleave(members, dim=1)
        )
        keys = unit_length(self.keys.of_piece(piece, keeps)).repeat_interleave(members, dim=1)
        values = self.values.of_piece(piece, keeps)
        betas = self.betas[piece.tokens].flatten(1, 2).float().sigmoid()
        logits = self.decays[piece.tokens].flatten(1, 2)
        decays = log_decays(logits, self.decay_bias, self.log_rates, self.least_log_decay).exp_()
        if piece.position == 0:
            state.zero_()
        read = torch.empty_like(values)
        for token, key in enumerate(keys):
            state.mul_(decays[token, :, :, None])
            error = values[token, :, None] - key[:, None] @ state
            state.addcmul_(key[:, :, None], betas[token, :, None] * error)
            read[token, :, None] = queries[token, :, None] @ state
        if piece.snapshot is not None and self.saved_states is not None:
            self.saved_states[piece.snapshot] = state
        return read

    def reference_scratch(self) -> int:
        _, heads, key_width, value_width = self.states.shape
        taps = self.keys.rings.shape[1]
        copied_state = 0 if self.keeps_states else self.states[0].nbytes
        return 4 * (len(self.gates) + taps) * heads * (5 * key_width + 5 * value_width) + copied_state

    @property
    def suits_native(self) -> bool:
        return max(self.states.shape[2:]) <= native.WIDEST_STATE and self.keys.rings.shape[1] <= native.MOST_TAPS

    def native(self, out: Tensor) -> None:
        _, key_heads, members, value_width = self.gates.shape
        native.call(
            "delta_rule",
            out=out,
            queries=self.queries.x,
            query_taps=self.queries.taps,
            query_rings=self.queries.rings,
            saved_query_rings=self.queries.saved_rings,
            keys=self.keys.x,
            key_taps=self.keys.taps,
            key_rings=self.keys.rings,
            saved_key_rings=self.keys.saved_rings,
            values=self.values.x,
            value_taps=self.values.taps,
            value_rings=self.values.rings,
            saved_value_rings=self.values.saved_rings,
            betas=self.betas,
            decays=self.decays,
            gates=self.gates,
            decay_bias=self.decay_bias,
            log_rates=self.log_rates,
            states=self.states,
            saved_states=self.saved_states,
            gain=self.gain,
            **self.spans.named(
                "query_starts", "lengths", "slots", "snapshot_rows", "snapshot_lengths", "prefill_spans"
            ),
            accepted_lengths=self.accepted_lengths,
            keeps_states=self.keeps_states,
            key_heads=key_heads,
            members=members,
            key_width=self.states.shape[2],
            value_width=value_width,
            decay_width=self.decays.shape[3],
            taps=self.keys.rings.shape[1],
            interleaved=self.interleaved,
            sigmoid_gates=self.sigmoid_gates,
            eps=self.eps,
            least_log_decay=self.least_log_decay or 0.0,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        if self.width > 1:
            drafted.launch(self, out, launcher)
            return
        if self.has_prompts:
            chunked.read_prefills(self, out, launcher)
            norm_and_gate(self, out, launcher)
        decode.launch(self, out, launcher)  # It comes last, since the norm writes the decodes' rows too.
