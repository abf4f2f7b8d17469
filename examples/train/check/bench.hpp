#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "findings.hpp"
#include "zeropar/core/memory.hpp"
#include "zeropar/core/philox.hpp"

namespace train::check {

namespace zp = zeropar;
using zp::Index;

/// The arrays of one trial, on the device that `Stream` belongs to. The inputs depend only on the
/// order in which they are asked for, so every device gets the same ones.
template <class Stream>
class Bench {
 public:
  Bench(Stream& stream, zp::MemoryPool& memory) : stream_(stream), memory_(memory) {}

  template <class Kernel>
  void run(const Kernel& kernel) {
    stream_.run(kernel);
  }

  template <class T>
  T* copy_of(const std::vector<T>& values) {
    const Index bytes = std::ssize(values) * zp::bytes_of<T>;
    const zp::Buffer& array = arrays_.emplace_back(memory_.allocate(bytes, zp::Use::buffers));
    stream_.upload(array.data(), values.data(), bytes);
    return array.data<T>();
  }

  template <class T>
  T* zeros(Index count) {
    return copy_of(std::vector<T>(zp::detail::to_size(count)));
  }

  template <zp::Real T>
  T* random(Index count, float low = -1.0F, float high = 1.0F) {
    std::vector<T> values(zp::detail::to_size(count));
    for (T& value : values) value = zp::from_float<T>(low + ((high - low) * draw()));
    return copy_of(values);
  }

  const zp::Token* ids(Index count, Index vocabulary) {
    std::vector<zp::Token> values(zp::detail::to_size(count));
    for (zp::Token& id : values)
      id = static_cast<zp::Token>(bits() % zp::detail::to_size(vocabulary));
    return copy_of(values);
  }

  /// An array that will be compared. It starts as zeros, unless it is one that exists.
  template <zp::Real T>
  T* output(const char* name, Index count, T* existing = nullptr) {
    T* array = existing != nullptr ? existing : zeros<T>(count);
    watched_.push_back({name, zp::dtype_of<T>, array, count});
    return array;
  }

  /// Waits for the kernels.
  std::vector<Output> read() {
    std::vector<Output> outputs;
    for (const Watched& array : watched_) {
      outputs.push_back({array.name, array.dtype, {}});
      zp::detail::visit_dtype(array.dtype, [&]<class T>(T) {
        std::vector<T> values(zp::detail::to_size(array.count));
        stream_.download(values.data(), array.data, array.count * zp::bytes_of<T>);
        stream_.synchronize();
        for (const T value : values) outputs.back().values.push_back(zp::to_float(value));
      });
    }
    return outputs;
  }

 private:
  struct Watched {
    const char* name;
    zp::DType dtype;
    const void* data;
    Index count;
  };

  std::uint32_t bits() { return zp::detail::philox(1, 0, draws_++).x; }
  float draw() { return zp::detail::unit_uniform(bits()); }

  Stream& stream_;
  zp::MemoryPool& memory_;
  std::vector<zp::Buffer> arrays_;
  std::vector<Watched> watched_;
  std::uint64_t draws_ = 0;
};

}  // namespace train::check
