#pragma once

#include <algorithm>
#include <span>

#include "zeropar/engine/batch.hpp"

namespace zeropar {

/// The default collate function, which stacks samples into a batch. A sample is a batch struct
/// whose fields have no row dimension. Each field must have the same shape in every sample.
struct Stack {
  template <class Sample>
  Sample operator()(std::span<const Sample> samples) const {
    detail::check_batch<Sample>();
    std::size_t next = 0;
    return detail::BatchTraits<Sample>::apply(samples.front(), [&](const auto&... like) {
      return Sample{stacked(samples, next++, like)...};  // braces evaluate in order
    });
  }

 private:
  template <class Sample, class T>
  static HostTensor<T> stacked(std::span<const Sample> samples, std::size_t field,
                               const HostTensor<T>& like) {
    Shape shape{std::ssize(samples)};
    for (int dim = 0; dim < like.shape().dims(); ++dim) shape.push_back(like.shape()[dim]);
    HostTensor<T> all(shape);
    T* row = all.data();
    for (const Sample& sample : samples) {
      const detail::HostField one = detail::BatchTraits<Sample>::erase(sample)[field];
      detail::require(one.shape == like.shape(), "field ", field, " is ", like.shape(),
                      " in one sample and ", one.shape,
                      " in another; give the loader a collate function that pads them");
      row = std::copy_n(static_cast<const T*>(one.data), like.size(), row);
    }
    return all;
  }
};

}  // namespace zeropar
