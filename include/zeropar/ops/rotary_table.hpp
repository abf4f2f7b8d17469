#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// Stretches rotary positions beyond the length that a model was trained on.
struct RotaryScaling {
  enum class Kind : std::uint8_t { none, linear, llama3 };

  Kind kind = Kind::none;
  double factor = 1.0;
  // llama3 stretches only the frequencies that turn few times within the original context.
  double low_frequency_factor = 1.0;
  double high_frequency_factor = 4.0;
  double original_context = 8192.0;

  bool operator==(const RotaryScaling&) const = default;
};

/// For `rotary`. `head_size` has no default.
struct RotaryOptions {
  Index head_size = 0;
  double theta = 10000.0;
  RotaryScaling scaling{};

  bool operator==(const RotaryOptions&) const = default;
};

namespace detail {

struct RotaryTable {
  RotaryOptions options;
  Index positions;

  bool operator==(const RotaryTable&) const = default;

  double frequency(Index pair) const {
    const RotaryScaling& s = options.scaling;
    const double plain = std::pow(
        options.theta, -2.0 * static_cast<double>(pair) / static_cast<double>(options.head_size));
    if (s.kind == RotaryScaling::Kind::none) return plain;
    if (s.kind == RotaryScaling::Kind::linear) return plain / s.factor;
    const double turns = s.original_context * plain / (2.0 * std::numbers::pi);
    const double kept = std::clamp(
        (turns - s.low_frequency_factor) / (s.high_frequency_factor - s.low_frequency_factor), 0.0,
        1.0);
    return plain * (kept + ((1.0 - kept) / s.factor));
  }

  Index size() const { return positions * options.head_size; }

  /// [positions, head_size]: cosines, then sines.
  std::vector<float> operator()() const {
    const Index half = options.head_size / 2;
    std::vector<float> table(to_size(size()));
    for (Index pair = 0; pair < half; ++pair) {
      const auto rate = static_cast<float>(frequency(pair));
      for (Index position = 0; position < positions; ++position) {
        const float angle = static_cast<float>(position) * rate;  // in fp32, as models were trained
        table[to_size((position * options.head_size) + pair)] = std::cos(angle);
        table[to_size((position * options.head_size) + half + pair)] = std::sin(angle);
      }
    }
    return table;
  }
};

}  // namespace detail
}  // namespace zeropar
