#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "zeropar/core/glob.hpp"
#include "zeropar/ops/adapter.hpp"

namespace zeropar {

/// Which biases LoRA trains: none, those of the adapted layers, or all.
enum class TrainedBiases : std::uint8_t { none, adapted, all };

/// Chooses what a layer that is tied to an embedding, such as the output head, shares with that
/// embedding under LoRA.
enum class Tying : std::uint8_t {
  weight,   // They share the weight, and each may have its own adapter.
  adapter,  // They share the weight and the embedding's adapter.
  none,     // The layer gets a weight of its own, which `load_model` fills from the table.
};

/// The options of LoRA. It adds low-rank adapters to the linear layers and embeddings of a model,
/// with no change to the model's code, and freezes all other parameters. An adapted linear layer
/// computes `W x + scale() * B A x`.
struct LoraOptions {
  static constexpr Index max_rank = 4096;

  Index rank = 8;
  float alpha = 8.0F;
  float dropout = 0.0F;  // of each adapter's input
  /// Glob patterns of the layers to adapt, matched against full names, such as "*.q_proj". The
  /// default is every Linear in `Blocks`. A pattern that ends in * does not match embeddings.
  std::vector<std::string> targets{};
  /// Glob patterns of parameters that stay trainable, matched against full names.
  std::vector<std::string> trainable{};
  TrainedBiases biases = TrainedBiases::none;

  bool rank_stabilized = false;   // rsLoRA: the scale is alpha / sqrt(rank), not alpha / rank
  float up_lr_multiplier = 1.0F;  // LoRA+: multiplies the learning rate of B
  bool pissa = false;             // PiSSA: A and B start from the SVD of W; see `start_pissa`
  bool quick = false;             // merges the adapter into W, to run only one product
  bool mixer = false;             // adds a trained [rank, rank] matrix between A and B
  bool mora = false;              // MoRA: one square matrix with as many values replaces A and B
  bool up_bias = false;           // adds a trained bias after B
  Tying tying = Tying::weight;

  float scale() const {
    const auto r = static_cast<float>(rank);
    return mora ? 1.0F : alpha / (rank_stabilized ? std::sqrt(r) : r);
  }
};

namespace detail {

/// A layer that has an adapter. The parts of a fused layer are consecutive entries with its name.
struct AdaptedLayer {
  std::string name;
  Parameter weight, bias{};
  Adapter adapter{};
  /// PiSSA's initial factors, whose product was subtracted from the weight.
  Parameter first_down{}, first_up{};
  bool is_embedding = false;
};

inline void validate(const LoraOptions& o) {
  require(o.rank >= 1 && o.rank <= LoraOptions::max_rank, "LoraOptions: the rank must be 1 to ",
          LoraOptions::max_rank, ", not ", o.rank);
  require(o.alpha > 0.0F && std::isfinite(o.alpha) && o.up_lr_multiplier >= 0.0F &&
              std::isfinite(o.up_lr_multiplier),
          "LoraOptions: needs a positive alpha and an up_lr_multiplier of 0 or more, but got ",
          o.alpha, " and ", o.up_lr_multiplier);
  require_dropout_rate(o.dropout, "LoraOptions");
  require(!o.quick || (o.dropout == 0.0F && !o.mixer),
          "LoraOptions: the quick form is one product, so it has no dropout and no mixer");
  require(!o.pissa || !o.mixer, "LoraOptions: PiSSA starts two factors, so it has no mixer");
  const bool varied =
      o.up_bias || o.quick || o.mixer || o.pissa || o.rank_stabilized || o.up_lr_multiplier != 1.0F;
  require(!o.mora || !varied,
          "LoraOptions: MoRA has one square and no scale, so it combines with no other variant");
}

/// The even side of a square with about as many values as LoRA's two factors.
inline Index mora_side(const Shape& weight, Index rank) {
  const Index side = std::lround(std::sqrt(static_cast<double>((weight[0] + weight[1]) * rank)));
  return std::max<Index>(2, side - (side % 2));
}

}  // namespace detail
}  // namespace zeropar
