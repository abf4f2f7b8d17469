#pragma once

#include <vector>

#include "zeropar/backend/kernels/fp8.hpp"
#include "zeropar/core/memory.hpp"

namespace zeropar::detail {

/// The output of `kernels::QuantizeFp8`.
struct Fp8Matrix {
  Buffer straight{}, transposed{}, scale{};
  Fp8Format format = e4m3;
  Index rows = 0;

  kernels::Fp8Operand operand(const Buffer& codes) const {
    return {codes.data<std::uint8_t>(), format, scale.data<float>()};
  }
};

/// Caches rounded weights and largest magnitudes during an FP8 step, so that neither is computed
/// twice. It is empty outside a step.
class Fp8Memory {
 public:
  class Step {
   public:
    /// `weights` is the number of rounded weights to cache: all, or none if ZeRO-3 gathers them.
    Step(Fp8Memory& memory, std::size_t weights, bool measures) : memory_(memory) {
      memory.weights_.resize(weights);
      memory.measures_ = measures;
    }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() {
      memory_.weights_.clear();
      memory_.last_ = {};
      memory_.measures_ = false;
    }

   private:
    Fp8Memory& memory_;
  };

  Fp8Matrix* place_of(int parameter) {
    return weights_.empty() ? nullptr : &weights_[to_size(parameter)];
  }

  /// Whether kernels find the largest magnitude of their results as they write them.
  bool measures() const { return measures_; }

  /// Only the latest result is remembered, since its product follows at once. Holding its buffer
  /// keeps operations from writing there, until they call `forget`.
  void remember(const Buffer& values, Index count, const Buffer& largest) {
    last_ = {values, largest, count};
  }
  void forget(const Buffer& values) {
    if (values.data() == last_.values.data()) last_ = {};
  }
  /// Returns the remembered largest magnitude, or an empty buffer if it belongs to other values.
  Buffer largest_of(const Buffer& values, Index count) const {
    return values.data() == last_.values.data() && count == last_.count ? last_.largest : Buffer();
  }

 private:
  struct Measurement {
    Buffer values, largest;
    Index count = 0;
  };

  std::vector<Fp8Matrix> weights_;  // by the parameter's index
  Measurement last_;
  bool measures_ = false;
};

}  // namespace zeropar::detail
