#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// LongRoPE's factors, one for each rotated pair of a head's elements. They are stored inline, so
/// that copying them during a step allocates nothing.
class PairFactors {
 public:
  static constexpr std::size_t most = 128;

  PairFactors() = default;
  explicit PairFactors(std::span<const float> factors) : count_(factors.size()) {
    detail::require(count_ <= most, "LongRoPE takes up to ", most, " factors, not ", count_);
    std::copy(factors.begin(), factors.end(), factors_.begin());
  }

  std::span<const float> values() const { return std::span(factors_).first(count_); }
  bool operator==(const PairFactors&) const = default;

 private:
  std::array<float, most> factors_{};
  std::size_t count_ = 0;
};

/// Scales rotary position embeddings for sequences longer than those that a model was trained on.
struct RotaryScaling {
  enum class Kind : std::uint8_t { none, linear, llama3, yarn, longrope };

  Kind kind = Kind::none;
  double factor = 1.0;
  // Llama 3 scales only the frequencies that make few rotations within the original context.
  double low_frequency_factor = 1.0;
  double high_frequency_factor = 4.0;
  double original_context = 8192.0;
  // YaRN does the same, with a ramp between `beta_slow` and `beta_fast` rotations. `truncates`
  // rounds the ends of the ramp to whole pairs.
  double beta_slow = 1.0;
  double beta_fast = 32.0;
  bool truncates = true;
  // LongRoPE divides each frequency by its long factor if a sequence exceeds the original context.
  PairFactors short_factors{};
  PairFactors long_factors{};
  /// Multiplies the rotated elements. By default, YaRN and LongRoPE derive it from `factor`.
  std::optional<double> attention_factor{};

  double gain() const {
    if (attention_factor || factor <= 1.0) return attention_factor.value_or(1.0);
    if (kind == Kind::yarn) return 1.0 + (0.1 * std::log(factor));
    if (kind != Kind::longrope) return 1.0;
    return std::sqrt(1.0 + (std::log(factor) / std::log(original_context)));
  }

  bool operator==(const RotaryScaling&) const = default;
};

/// Describes the scaling, for messages and for comparing a model with its checkpoint.
inline std::string to_string(const RotaryScaling& s) {
  using detail::concat;
  using Kind = RotaryScaling::Kind;
  if (s.kind == Kind::none) return "none";
  if (s.kind == Kind::linear) return concat("linear by ", s.factor);
  if (s.kind == Kind::llama3) {
    return concat("llama3 by ", s.factor, ", from ", s.low_frequency_factor, " to ",
                  s.high_frequency_factor, " turns in ", s.original_context, " positions");
  }
  const std::string rest = concat(s.original_context, " positions, with a gain of ", s.gain());
  if (s.kind == Kind::yarn) {
    return concat("yarn by ", s.factor, ", from ", s.beta_slow, " to ", s.beta_fast,
                  s.truncates ? " truncated" : "", " turns in ", rest);
  }
  std::string factors;
  for (const float factor : s.short_factors.values()) factors += concat(" ", factor);
  factors += " or";
  for (const float factor : s.long_factors.values()) factors += concat(" ", factor);
  return concat("longrope by", factors, " beyond ", rest);
}

/// The options of `rotary`. `head_size` must be set.
struct RotaryOptions {
  Index head_size = 0;
  double theta = 10000.0;
  RotaryScaling scaling{};
  /// The fraction of each head's elements that is rotated, counted from the start of the head.
  double share = 1.0;

  /// Returns the number of rotated elements in each head.
  Index turning() const { return static_cast<Index>(static_cast<double>(head_size) * share); }

  bool operator==(const RotaryOptions&) const = default;
};

namespace detail {

inline void validate(const RotaryOptions& o) {
  require(o.head_size % 2 == 0 && o.theta > 0.0,
          "rotary: needs an even head size and a positive theta, but got ", o.head_size, " and ",
          o.theta);
  require(o.share > 0.0 && o.share <= 1.0 && o.turning() > 0 && o.turning() % 2 == 0,
          "rotary: a share of ", o.share, " of a head of ", o.head_size,
          " must be a positive, even number of its elements");
  if (o.scaling.kind != RotaryScaling::Kind::longrope) return;
  const Index shorts = std::ssize(o.scaling.short_factors.values());
  const Index longs = std::ssize(o.scaling.long_factors.values());
  require(shorts == o.turning() / 2 && longs == shorts, "rotary: LongRoPE needs ", o.turning() / 2,
          " short and long factors each, but got ", shorts, " and ", longs);
}

struct RotaryTable {
  RotaryOptions options;
  Index positions;
  bool is_long = false;  // for LongRoPE

  bool operator==(const RotaryTable&) const = default;

  double frequency(Index pair) const {
    using Kind = RotaryScaling::Kind;
    const RotaryScaling& s = options.scaling;
    const double plain = std::pow(
        options.theta, -2.0 * static_cast<double>(pair) / static_cast<double>(options.turning()));
    if (s.kind == Kind::none) return plain;
    if (s.kind == Kind::linear) return plain / s.factor;
    if (s.kind == Kind::longrope)
      return plain / double{(is_long ? s.long_factors : s.short_factors).values()[to_size(pair)]};
    const double turns = s.original_context * plain / (2.0 * std::numbers::pi);
    const double kept = std::clamp(
        s.kind == Kind::yarn
            ? 1.0 - yarn_ramp(pair)
            : (turns - s.low_frequency_factor) / (s.high_frequency_factor - s.low_frequency_factor),
        0.0, 1.0);
    return plain * (kept + ((1.0 - kept) / s.factor));
  }

  /// 0 at the pair that turns `beta_fast` times, and 1 at the one that turns `beta_slow` times.
  double yarn_ramp(Index pair) const {
    const RotaryScaling& s = options.scaling;
    const auto size = static_cast<double>(options.turning());
    const auto pair_with = [&](double turns) {
      return size / 2 * std::log(s.original_context / (2.0 * std::numbers::pi * turns)) /
             std::log(options.theta);
    };
    const double fast = pair_with(s.beta_fast), slow = pair_with(s.beta_slow);
    const double first = std::max(s.truncates ? std::floor(fast) : fast, 0.0);
    const double last = std::min(s.truncates ? std::ceil(slow) : slow, size - 1.0);
    return (static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first);
  }

  Index size() const { return positions * options.turning(); }

  /// [positions, turning]: cosines, then sines.
  std::vector<float> operator()() const {
    const Index half = options.turning() / 2;
    const auto gain = static_cast<float>(options.scaling.gain());
    std::vector<float> table(to_size(size()));
    for (Index pair = 0; pair < half; ++pair) {
      const auto rate = static_cast<float>(frequency(pair));
      for (Index position = 0; position < positions; ++position) {
        const float angle = static_cast<float>(position) * rate;  // in fp32, as models were trained
        table[to_size((position * 2 * half) + pair)] = gain * std::cos(angle);
        table[to_size((position * 2 * half) + half + pair)] = gain * std::sin(angle);
      }
    }
    return table;
  }
};

}  // namespace detail
}  // namespace zeropar
