#pragma once

#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "zeropar/io/output_file.hpp"

namespace zeropar::detail {

struct TensorHeading {
  std::string name;
  Shape shape;
  DType dtype;

  Index bytes() const { return shape.elements() * size_of(dtype); }
};

/// Writes a safetensors file without holding it: the header first, then the tensors' bytes in
/// order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::string& path, const std::vector<TensorHeading>& tensors)
      : file_(path) {
    for (const TensorHeading& tensor : tensors) missing_ += tensor.bytes();
    file_.append(header_of(tensors));
  }

  /// All that comes before the data: the length, and the JSON.
  static std::string header_of(const std::vector<TensorHeading>& tensors) {
    Index offset = 0;
    boost::json::object header{{"__metadata__", boost::json::object{{"format", "pt"}}}};
    for (const TensorHeading& tensor : tensors) {
      boost::json::array shape;
      for (int dim = 0; dim < tensor.shape.dims(); ++dim) shape.emplace_back(tensor.shape[dim]);
      header[tensor.name] = boost::json::object{
          {"dtype", traits_of(tensor.dtype).in_safetensors},
          {"shape", shape},
          {"data_offsets", boost::json::array{offset, offset + tensor.bytes()}}};
      offset += tensor.bytes();
    }
    std::string text = boost::json::serialize(header);
    text.resize(to_size(round_up(std::ssize(text), 8)), ' ');
    const std::uint64_t length = text.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
  }

  void append(const void* data, Index bytes) {
    file_.append(data, bytes);
    missing_ -= bytes;
    unflushed_ += bytes;
    if (unflushed_ < flush_bytes) return;
    file_.start_flushing();
    unflushed_ = 0;
  }

  void finish() {
    require(missing_ == 0, "a safetensors file's header and data differ by ", missing_, " bytes");
    file_.finish();
  }

 private:
  static constexpr Index flush_bytes = Index{8} << 20;

  OutputFile file_;
  Index missing_ = 0, unflushed_ = 0;
};

}  // namespace zeropar::detail
