#pragma once

#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail {

/// `kernels::Convert` for dtypes that are known at run time: equal ones, or one of them fp32.
template <class Stream>
void convert(Stream& stream, void* to, DType to_dtype, const void* from, DType from_dtype,
             Index count) {
  if (to_dtype == from_dtype) {
    if (to != from) stream.run(kernels::Copy{to, from, count * size_of(to_dtype)});
    return;
  }
  const auto run = [&]<class T>(T) {
    if (to_dtype == DType::fp32) {
      stream.run(
          kernels::Convert<T, float>{static_cast<float*>(to), static_cast<const T*>(from), count});
    } else {
      stream.run(
          kernels::Convert<float, T>{static_cast<T*>(to), static_cast<const float*>(from), count});
    }
  };
  visit_narrow_dtype(to_dtype == DType::fp32 ? from_dtype : to_dtype, run);
}

/// total += x
template <class Stream>
void accumulate(Stream& stream, float* total, const void* x, DType dtype, Index count) {
  visit_dtype(dtype, [&]<class T>(T) {
    stream.run(kernels::Accumulate<T>{total, static_cast<const T*>(x), count});
  });
}

}  // namespace zeropar::detail
