#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar {

/// A row-major array in host memory: a field of a batch, or a value read back from the engine.
template <class T>
class HostTensor {
 public:
  HostTensor() : HostTensor(Shape{0}) {}

  /// Constructs a tensor of zeros.
  explicit HostTensor(const Shape& shape)
      : shape_(shape), values_(detail::to_size(shape.elements())) {}

  /// Throws unless there is one value for each element.
  HostTensor(const Shape& shape, std::vector<T> values)
      : shape_(shape), values_(std::move(values)) {
    detail::require(static_cast<Index>(values_.size()) == size(), "HostTensor: the shape ", shape,
                    " needs ", size(), " values, but got ", values_.size());
  }

  const Shape& shape() const { return shape_; }
  Index size() const { return shape_.elements(); }
  T* data() { return values_.data(); }
  const T* data() const { return values_.data(); }
  T& operator[](Index i) { return values_[detail::to_size(i)]; }
  const T& operator[](Index i) const { return values_[detail::to_size(i)]; }
  auto begin() { return values_.begin(); }
  auto end() { return values_.end(); }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

  /// Returns a copy of some rows of the first dimension, such as one rank's share of a global
  /// batch.
  HostTensor rows(Range range) const {
    detail::require(0 <= range.begin && range.begin <= range.end && range.end <= shape_[0],
                    "HostTensor: rows ", range.begin, " to ", range.end, " are outside ", shape_);
    const Index width = shape_.after(0);
    return {shape_.with(0, range.size()),
            std::vector<T>(data() + (range.begin * width), data() + (range.end * width))};
  }

  bool operator==(const HostTensor&) const = default;

 private:
  Shape shape_;
  std::vector<T> values_;
};

/// The type of token ids and class labels.
using Token = std::int32_t;

/// Losses skip the positions that have this label.
inline constexpr Token ignored_label = -100;

}  // namespace zeropar
