#pragma once

// This header chooses a row's next token from its logits.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "zeropar/core/host_tensor.hpp"

namespace zeropar {

/// The options of `generate`. Every rank must pass the same options. The penalty, the temperature,
/// `top_k` and `top_p` are applied in that order.
struct GenerationOptions {
  /// The end token is suppressed until `min_new_tokens` tokens have been generated.
  Index max_new_tokens = 20;
  Index min_new_tokens = 0;
  /// Penalises the tokens already in the row, including the prompt: their positive logits are
  /// divided by it, and their negative logits multiplied.
  float repetition_penalty = 1.0F;
  /// The sampling temperature. 0 always takes the likeliest token (greedy decoding).
  float temperature = 0.0F;
  /// Keeps the k likeliest tokens, and any that tie with the last of them. 0 keeps all.
  Index top_k = 0;
  /// Keeps the likeliest tokens until their probabilities add up to at least p. The probabilities
  /// are not renormalised after `top_k`.
  float top_p = 1.0F;
  std::optional<Token> end_id{};
  /// If true, generation stops once every row on every rank has ended. Otherwise all
  /// `max_new_tokens` steps run, which is useful for timing.
  bool early_finish = true;
  /// Each random draw depends only on this seed, the row's index among all ranks' rows, and the
  /// step.
  std::uint64_t seed = 0;
  /// Further tokens that end a row as `end_id` does. Many chat models have two.
  std::vector<Token> other_end_ids{};
  /// Called with each token of this dp rank's rows as soon as it is chosen. Unlike the other
  /// options, it may differ between ranks.
  std::function<void(Index row, Token token)> on_token{};

  std::vector<Token> end_ids() const {
    std::vector<Token> all = other_end_ids;
    if (end_id) all.push_back(*end_id);
    return all;
  }
};

namespace detail {

inline void validate(const GenerationOptions& o) {
  require(
      o.min_new_tokens >= 0 && o.max_new_tokens >= o.min_new_tokens && o.max_new_tokens <= 1 << 24,
      "GenerationOptions: cannot make at least ", o.min_new_tokens, " and at most ",
      o.max_new_tokens, " tokens; the limit is ", 1 << 24);
  require(o.temperature >= 0.0F && o.repetition_penalty > 0.0F && o.top_k >= 0 && o.top_p > 0.0F &&
              o.top_p <= 1.0F && std::isfinite(o.temperature + o.repetition_penalty),
          "GenerationOptions: temperature and top_k cannot be negative, repetition_penalty must be "
          "positive, and top_p must be in (0, 1]");
  require(o.temperature > 0.0F || (o.top_k == 0 && o.top_p == 1.0F),
          "GenerationOptions: top_k and top_p are for sampling; set a temperature");
}

struct Sampled {
  Token token;
  double log_probability;  // before the temperature
};

inline void apply_penalties(std::span<float> logits, const std::vector<Token>& row, Index made,
                            const GenerationOptions& o) {
  for (const Token end : o.end_ids()) {
    require(end >= 0 && end < std::ssize(logits), "GenerationOptions: the end token ", end,
            " is outside the vocabulary of ", logits.size());
    if (made < o.min_new_tokens) logits[to_size(end)] = -std::numeric_limits<float>::infinity();
  }
  std::vector<bool> seen(logits.size());
  for (const Token token : row) {
    if (token < 0 || token >= std::ssize(logits)) continue;  // such as a placeholder
    float& logit = logits[to_size(token)];
    if (!seen[to_size(token)])
      logit = logit > 0.0F ? logit / o.repetition_penalty : logit * o.repetition_penalty;
    seen[to_size(token)] = true;
  }
}

/// exp(logit / temperature), relative to the largest, and 0 for what the filters leave out.
inline std::vector<double> filtered_weights(std::span<const float> logits,
                                            const GenerationOptions& o) {
  const double top = *std::max_element(logits.begin(), logits.end());
  std::vector<double> weights(logits.size());
  std::transform(logits.begin(), logits.end(), weights.begin(),
                 [&](double logit) { return std::exp((logit - top) / o.temperature); });
  if (o.top_k == 0 && o.top_p == 1.0F) return weights;

  std::vector<std::size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  const float least =
      logits[order[to_size(o.top_k > 0 ? std::min(o.top_k, std::ssize(order)) : std::ssize(order)) -
                   1]];
  const double enough = o.top_p * std::accumulate(weights.begin(), weights.end(), 0.0);
  double likelier = 0.0;
  for (const std::size_t token : order) {
    const bool kept = logits[token] >= least && (o.top_p == 1.0F || likelier < enough);
    likelier += weights[token];
    if (!kept) weights[token] = 0.0;
  }
  return weights;
}

/// `uniform` is in (0, 1). The row has `made` new tokens. It changes `logits`.
inline Sampled sample(std::span<float> logits, const std::vector<Token>& row, Index made,
                      const GenerationOptions& o, double uniform) {
  require(std::all_of(logits.begin(), logits.end(), [](float x) { return std::isfinite(x); }),
          "generation: the model's logits are not finite");
  apply_penalties(logits, row, made, o);
  auto chosen = to_size(std::max_element(logits.begin(), logits.end()) - logits.begin());
  const double top = logits[chosen];
  if (o.temperature > 0.0F) {
    std::vector<double> sums = filtered_weights(logits, o);
    std::partial_sum(sums.begin(), sums.end(), sums.begin());
    chosen =
        to_size(std::upper_bound(sums.begin(), sums.end(), uniform * sums.back()) - sums.begin());
  }
  double sum = 0.0;
  for (const float logit : logits) sum += std::exp(logit - top);
  return {static_cast<Token>(chosen), logits[chosen] - top - std::log(sum)};
}

}  // namespace detail
}  // namespace zeropar
