#include <algorithm>
#include <cmath>
#include <numeric>

#include "paths.h"

namespace snug {
namespace {

constexpr float kNever = -INFINITY, kWorst = -1e30f;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float sqrt_softplus(float x) { return std::sqrt(std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x)))); }

void score(const Route& op, const float* logits, float* scores) {
    for (Index i = 0; i < op.experts; ++i) scores[i] = logits[i] + (op.logit_bias ? op.logit_bias[i] : 0);
    if (op.scoring != Route::Scoring::softmax) {
        std::transform(scores, scores + op.experts, scores,
                       op.scoring == Route::Scoring::sigmoid ? sigmoid : sqrt_softplus);
        return;
    }
    const float peak = *std::max_element(scores, scores + op.experts);
    float mass = 0;
    for (Index i = 0; i < op.experts; ++i) mass += scores[i] = std::exp(scores[i] - peak);
    for (Index i = 0; i < op.experts; ++i) scores[i] /= mass;
}

// A group goes by its best member, or by the sum of its best two.
void close_worst_groups(const Route& op, float* merits, float* group_merits) {
    const Index members = op.experts / op.groups;
    for (Index group = 0; group < op.groups; ++group) {
        float best = kWorst, second = kWorst;
        for (Index i = group * members; i < (group + 1) * members; ++i) {
            second = std::max(second, std::min(best, merits[i]));
            best = std::max(best, merits[i]);
        }
        group_merits[group] = op.scoring == Route::Scoring::softmax ? best : best + second;
    }
    for (Index i = 0; i < op.top_groups; ++i) *std::max_element(group_merits, group_merits + op.groups) = kNever;
    for (Index group = 0; group < op.groups; ++group) {
        if (group_merits[group] != kNever) std::fill_n(merits + group * members, members, kNever);
    }
}

}  // namespace

void route(const Route& op) {
    float* scores = reinterpret_cast<float*>(op.scratch.data);
    float* merits = scores + op.experts;
    float* group_merits = merits + op.experts;
    const Index taken = op.top_k + (op.gate_columns > 0);  // by each token
    for (Index token = 0; token < op.tokens; ++token) {
        const float* logits = &op.logits[token * (op.experts + op.gate_columns)];
        score(op, logits, scores);
        for (Index i = 0; i < op.experts; ++i) {
            const float merit = scores[i] + (op.bias ? op.bias[i] : 0);
            merits[i] = merit > kWorst ? merit : kWorst;  // Even NaN gives distinct experts.
        }
        if (op.top_groups < op.groups) close_worst_groups(op, merits, group_merits);

        int32_t* chosen = &op.chosen[token * taken];
        float* weights = &op.weights[token * taken];
        for (Index rank = 0; rank < op.top_k; ++rank) {
            const Index expert = op.experts_by_token ? op.experts_by_token[op.token_ids[token] * op.top_k + rank]
                                                     : std::max_element(merits, merits + op.experts) - merits;
            chosen[rank] = expert;
            weights[rank] = scores[expert];
            merits[expert] = kNever;
        }
        const float mass = op.renormalise ? std::accumulate(weights, weights + op.top_k, 1e-20f) : 1;
        for (Index rank = 0; rank < op.top_k; ++rank) {
            weights[rank] *= float(op.scale) / mass * (op.expert_scales ? op.expert_scales[chosen[rank]] : 1);
        }
        if (op.gate_columns) {
            chosen[op.top_k] = op.experts;
            weights[op.top_k] = sigmoid(logits[op.experts]);
        }
        if (op.visible && op.visible[token] == 0) std::fill_n(chosen, taken, -1);
    }
}

}  // namespace snug
