#pragma once

// This header is optional, because it needs DLPack's header.

#include <dlpack/dlpack.h>

#include <cstddef>
#include <string>

#include "zeropar/hosted/parameter.hpp"

namespace zeropar {
namespace detail {

inline BorrowedParameter describe_dlpack(const std::string& name, const DLTensor& tensor) {
  require(tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDA ||
              tensor.device.device_type == kDLCUDAHost ||
              tensor.device.device_type == kDLCUDAManaged,
          name, " is on a DLPack device of type ", static_cast<int>(tensor.device.device_type),
          ", which is neither the CPU nor CUDA");
  const auto is = [&](DLDataTypeCode code, int bits) {
    return tensor.dtype.code == code && tensor.dtype.bits == bits && tensor.dtype.lanes == 1;
  };
  require(is(kDLFloat, 32) || is(kDLFloat, 16) || is(kDLBfloat, 16), name, " has the DLPack code ",
          int{tensor.dtype.code}, " with ", int{tensor.dtype.bits},
          " bits, not fp32, bf16 or fp16");
  require(tensor.ndim >= 0 && tensor.ndim <= Shape::max_dims, name, " has ", tensor.ndim,
          " dimensions, but at most ", Shape::max_dims, " are allowed");
  Shape shape;
  for (int dim = 0; dim < tensor.ndim; ++dim) shape.push_back(tensor.shape[dim]);
  for (int dim = 0; dim < tensor.ndim && tensor.strides != nullptr; ++dim) {
    require(shape[dim] == 1 || tensor.strides[dim] == shape.after(dim), name,
            " must be dense and row-major, but its dimension ", dim, " has the stride ",
            tensor.strides[dim], ", not ", shape.after(dim));
  }
  const DType dtype = is(kDLFloat, 32) ? DType::fp32 : is(kDLFloat, 16) ? DType::fp16 : DType::bf16;
  return {name, static_cast<std::byte*>(tensor.data) + tensor.byte_offset, dtype, shape};
}

}  // namespace detail

/// Describes DLPack tensors as a parameter for `shard_optimizer`. Their memory must stay alive, but
/// the `DLTensor` structs need not. Throws unless they are contiguous, have the same shape, and are
/// fp32, bf16 or fp16.
inline BorrowedParameter from_dlpack(const std::string& name, const DLTensor& weights,
                                     const DLTensor* gradient = nullptr) {
  BorrowedParameter parameter = detail::describe_dlpack(name, weights);
  if (gradient == nullptr) return parameter;
  const BorrowedParameter other = detail::describe_dlpack("the gradient of " + name, *gradient);
  detail::require(other.shape == parameter.shape, name, " is ", parameter.shape,
                  ", but its gradient is ", other.shape);
  parameter.gradient = other.weights;
  parameter.gradient_dtype = other.dtype;
  return parameter;
}

}  // namespace zeropar
