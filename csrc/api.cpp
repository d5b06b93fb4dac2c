// Python calls these C functions through ctypes, which releases the GIL around each.
#include "numa.h"
#include "paths.h"
#include "pool.h"
#include "worker.h"

using namespace snug;

#pragma GCC visibility push(default)
extern "C" {

// Operations return whether they ran.
int snug_linear(const Linear* op) { return path().linear(*op); }
int snug_fused_experts(const FusedExperts* op) { return path().fused_experts(*op); }
int snug_gated_activation(const GatedActivation* op) { return path().gated_activation(*op), true; }
int snug_add_rms_norm(const AddRmsNorm* op) { return path().add_rms_norm(*op), true; }
int snug_sandwich_norm(const SandwichNorm* op) { return path().sandwich_norm(*op), true; }
int snug_rope_and_cache(const RopeAndCache* op) { return path().rope_and_cache(*op), true; }
int snug_decode_attention(const DecodeAttention* op) { return path().decode_attention(*op), true; }
int snug_prefill_attention(const PrefillAttention* op) { return path().prefill_attention(*op), true; }
int snug_delta_rule(const DeltaRule* op) { return path().delta_rule(*op), true; }
int snug_embed(const Embed* op) { return path().embed(*op), true; }
int snug_per_head_matmul(const PerHeadMatmul* op) { return path().per_head_matmul(*op), true; }
int snug_route(const Route* op) { return route(*op), true; }

// Python compares these with the sizes of its own structures.
int snug_linear_size() { return sizeof(Linear); }
int snug_fused_experts_size() { return sizeof(FusedExperts); }
int snug_gated_activation_size() { return sizeof(GatedActivation); }
int snug_add_rms_norm_size() { return sizeof(AddRmsNorm); }
int snug_sandwich_norm_size() { return sizeof(SandwichNorm); }
int snug_rope_and_cache_size() { return sizeof(RopeAndCache); }
int snug_decode_attention_size() { return sizeof(DecodeAttention); }
int snug_prefill_attention_size() { return sizeof(PrefillAttention); }
int snug_delta_rule_size() { return sizeof(DeltaRule); }
int snug_embed_size() { return sizeof(Embed); }
int snug_per_head_matmul_size() { return sizeof(PerHeadMatmul); }
int snug_route_size() { return sizeof(Route); }

// It returns null past the last.
const char* snug_path_name(int index) {
    return index < std::ssize(usable_paths()) ? usable_paths()[index]->name : nullptr;
}
void snug_use_path(int index) { use_path(*usable_paths()[index]); }

int snug_threads() { return pool_size(); }
void snug_set_threads(int threads) { resize_pool(threads); }
void snug_place(Byte* data, Index pieces, Index piece_bytes) { place(data, pieces, piece_bytes); }

Worker* snug_worker_open(int32_t* signals, const FusedExperts* layers, Index count) {
    return new Worker(signals, {layers, layers + count});
}
void snug_worker_expect(Worker* worker, Index jobs) { worker->expect(jobs); }
void snug_worker_close(Worker* worker) { delete worker; }

}
#pragma GCC visibility pop
