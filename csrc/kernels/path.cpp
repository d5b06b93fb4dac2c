// This file is compiled once for each instruction set. All that it includes from this folder is private to it.
#include "../paths.h"

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "per_head.h"
#include "prefill.h"

#define QUOTE(name) #name
#define NAME(path) QUOTE(path)

const snug::Path snug::SNUG_PATH = {
    NAME(SNUG_PATH), linear, fused_experts, gated_activation, add_rms_norm, sandwich_norm, rope_and_cache,
    decode_attention, prefill_attention, delta_rule, embed, per_head_matmul,
};
