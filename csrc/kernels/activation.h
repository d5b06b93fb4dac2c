// This is the gated activation between an MLP's two matmuls.
#pragma once

#include "vectors.h"

namespace snug {
namespace {

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// Returns cap * tanh(x / cap). Near 0, subtracting 1 would lose digits, and tanh's series needs few terms.
INLINE Floats capped(Floats x, float cap) {
    x /= cap;
    const Floats square = x * x, series = x * (1 - square * (1.0f / 3 - square * (2.0f / 15)));
    return cap * (square < 0.01f ? series : 2 * sigmoid(2 * x) - 1);
}

// Returns the activation of `gate` times `up`.
INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
    using Function = Activation::Function;
    constexpr float kGeluSlope = 1.5957691216f;  // 2 * sqrt(2 / pi), since (1 + tanh(z)) / 2 is sigmoid(2 * z)
    switch (activation.function) {
        case Function::silu: return gate / (1 + exp(-gate)) * up;
        case Function::gelu_tanh: return gate / (1 + exp(-kGeluSlope * (gate + 0.044715f * gate * gate * gate))) * up;
        case Function::clamped_silu:
        case Function::clamped_swiglu: {
            const Floats limit = splat(activation.limit);
            gate = gate > limit ? limit : gate;
            up = up > limit ? limit : up < -limit ? -limit : up;
            if (activation.function == Function::clamped_swiglu) up += 1;
            return gate / (1 + exp(-float(activation.slope) * gate)) * up;
        }
        case Function::situ: return capped(gate, activation.limit) * sigmoid(gate) * capped(up, activation.up_limit);
    }
    __builtin_unreachable();
}

}  // namespace
}  // namespace snug
