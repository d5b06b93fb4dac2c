// A path is the kernels, compiled for one instruction set.
#pragma once

#include <vector>

#include "arguments.h"

namespace snug {

// Those that return a bool do nothing, and return false, if their scratch is too small.
struct Path {
    const char* name;
    bool (*linear)(const Linear&);
    bool (*fused_experts)(const FusedExperts&);
    void (*gated_activation)(const GatedActivation&);
    void (*add_rms_norm)(const AddRmsNorm&);
    void (*sandwich_norm)(const SandwichNorm&);
    void (*rope_and_cache)(const RopeAndCache&);
    void (*decode_attention)(const DecodeAttention&);
    void (*prefill_attention)(const PrefillAttention&);
    void (*delta_rule)(const DeltaRule&);
    void (*embed)(const Embed&);
    void (*per_head_matmul)(const PerHeadMatmul&);
};

extern const Path portable, avx2, avx512, vnni, amx, neon;

// Those that this processor runs, fastest first.
const std::vector<const Path*>& usable_paths();

const Path& path();
void use_path(const Path& chosen);

// It has too little arithmetic to need a copy in each path.
void route(const Route& op);

}  // namespace snug
