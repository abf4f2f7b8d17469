#pragma once

#include <cmath>
#include <optional>

#include "zeropar/nn/linear.hpp"
#include "zeropar/ops/experts/options.hpp"

namespace zeropar {

/// The sizes and variants of a `Gpt`. `vocabulary`, `hidden`, `layers` and `heads` must be set.
struct GptConfig {
  Index vocabulary = 0;
  Index hidden = 0;
  Index intermediate = 0;  // 0: 4 * hidden
  Index layers = 0;
  Index heads = 0;
  Index max_positions = 1024;
  float norm_epsilon = 1e-5F;
  float init_deviation = 0.02F;
  float embedding_dropout = 0.0F;
  float attention_dropout = 0.0F;
  float residual_dropout = 0.0F;  // on the output of each attention and MLP
  bool fused_qkv = true;
  bool tied_head = true;
  bool causal = true;
  bool scales_by_head_size = true;  // divides the attention scores by sqrt(head size)
  bool scales_by_layer = false;     // divides them by the layer's number, counted from 1
  bool top_query = false;           // PanGu's last layer, whose queries come from a table
  bool normed_residual = false;     // residuals add the norm's output, not its input
  ExpertOptions experts{};          // if `count` is set, experts replace each MLP
  /// After this token, positions restart and attention cannot look back.
  std::optional<Token> end_of_document{};
  /// `Gpt::loss` skips the positions whose input token is this id.
  std::optional<Token> unscored_id{};

  // The next three apply to a `GptClassifier`.
  Index classes = 0;
  std::optional<Token> padding_id{};
  bool single_label = true;  // false if `problem_type` is regression or multi-label

  /// Returns this config with the defaults filled in. Throws if the sizes contradict each other.
  GptConfig resolved() const {
    GptConfig c = *this;
    detail::require(heads > 0 && hidden > 0 && hidden % heads == 0, "GPT: the hidden size ", hidden,
                    " is not a positive multiple of the ", heads, " heads");
    detail::require(layers >= (top_query ? 1 : 0), "GPT: cannot have ", layers, " layers",
                    top_query ? " with the top query layer among them" : "");
    if (intermediate == 0) c.intermediate = 4 * hidden;
    if (experts.count != 0) c.experts = experts.resolved();
    for (const float rate : {embedding_dropout, attention_dropout, residual_dropout})
      detail::require_dropout_rate(rate, "GPT");
    for (const std::optional<Token> id : {end_of_document, unscored_id, padding_id}) {
      detail::require(!id || (*id >= 0 && *id < vocabulary), "GPT: the token id ", id.value_or(0),
                      " is outside the vocabulary of ", vocabulary);
    }
    return c;
  }

  /// Returns the config of a PanGu with the same sizes.
  GptConfig as_pangu() const {
    GptConfig c = *this;
    c.top_query = true;
    c.fused_qkv = false;
    return c;
  }

  Index head_size() const { return hidden / heads; }

  float score_scale(Index layer) const {
    return (scales_by_head_size ? 1.0F / std::sqrt(static_cast<float>(head_size())) : 1.0F) /
           static_cast<float>(scales_by_layer ? layer + 1 : 1);
  }

  LinearOptions linear() const { return {.bias = true, .init = Init::normal(init_deviation)}; }

  /// The projections that write to the residual stream start with smaller weights, so that its
  /// variance does not grow with depth.
  LinearOptions output_linear() const {
    return {.bias = true,
            .init = Init::normal(init_deviation / std::sqrt(2.0F * static_cast<float>(layers)))};
  }
};

}  // namespace zeropar
