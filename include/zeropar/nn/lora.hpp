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

/// What a layer that is tied to an embedding shares with it under LoRA.
enum class Tying : std::uint8_t {
  weight,   // Each of the two may have an adapter of its own.
  adapter,  // the weight, and the embedding's adapter too
  none,     // The layer gets a weight of its own, which `load_model` fills from the table.
};

/// Gives linear layers and embeddings of an unchanged model low-rank adapters, and freezes all
/// else.
struct LoraOptions {
  static constexpr Index max_rank = 4096;

  Index rank = 8;
  float alpha = 8.0F;
  float dropout = 0.0F;  // of each adapter's input
  /// Globs over whole layer names, such as "*.q_proj". By default, every Linear in `Blocks`. A glob
  /// that ends in * leaves out embeddings.
  std::vector<std::string> targets{};
  /// Globs over whole parameter names that stay trainable.
  std::vector<std::string> trainable{};
  TrainedBiases biases = TrainedBiases::none;

  bool rank_stabilized = false;   // rsLoRA: the scale is alpha / sqrt(rank), not alpha / rank
  float up_lr_multiplier = 1.0F;  // LoRA+: multiplies the learning rate of the second factor
  bool pissa = false;             // the factors start as the weight's top: see `start_pissa`
  bool quick = false;             // one product with the merged weight
  bool mixer = false;             // a trained square between the factors
  bool mora = false;              // one square of as many values, in place of the factors
  bool up_bias = false;           // a trained bias after the second factor
  Tying tying = Tying::weight;

  float scale() const {
    const auto r = static_cast<float>(rank);
    return mora ? 1.0F : alpha / (rank_stabilized ? std::sqrt(r) : r);
  }
};

namespace detail {

/// A layer that got an adapter. The parts of a fused one follow each other, with its name.
struct AdaptedLayer {
  std::string name;
  Parameter weight, bias{};
  Adapter adapter{};
  /// PiSSA's factors as they started, and so what was taken out of the weight.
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
