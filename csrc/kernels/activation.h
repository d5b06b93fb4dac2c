// This is the gated activation between an MLP's two matmuls.
#pragma once

#include "vectors.h"

namespace snug {
namespace {

// Returns the activation of `gate` times `up`.
INLINE Floats activate(Activation activation, Floats gate, Floats up) {
    constexpr float kGeluSlope = 1.5957691216f;  // 2 * sqrt(2 / pi), since (1 + tanh(z)) / 2 is sigmoid(2 * z)
    switch (activation) {
        case Activation::silu: return gate / (1 + exp(-gate)) * up;
        case Activation::gelu_tanh: return gate / (1 + exp(-kGeluSlope * (gate + 0.044715f * gate * gate * gate))) * up;
    }
    __builtin_unreachable();
}

}  // namespace
}  // namespace snug
