#pragma once

#include <vector>

#include "zeropar/backend/kernels/fp8.hpp"
#include "zeropar/core/memory.hpp"

namespace zeropar::detail {

/// What `kernels::QuantizeFp8` gave.
struct Fp8Matrix {
  Buffer straight{}, transposed{}, scale{};
  Fp8Format format = e4m3;
  Index rows = 0;

  kernels::Fp8Operand operand(const Buffer& codes) const {
    return {codes.data<std::uint8_t>(), format, scale.data<float>()};
  }
};

/// The rounded weights of one step, by the parameter's index. It has no places outside a step, and
/// none under ZeRO-3, where no rank is to keep whole weights.
class Fp8Weights {
 public:
  class Step {
   public:
    Step(Fp8Weights& weights, std::size_t places) : weights_(weights) {
      weights.kept_.resize(places);
    }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { weights_.kept_.clear(); }

   private:
    Fp8Weights& weights_;
  };

  Fp8Matrix* place_of(int parameter) {
    return kept_.empty() ? nullptr : &kept_[to_size(parameter)];
  }

 private:
  std::vector<Fp8Matrix> kept_;
};

}  // namespace zeropar::detail
