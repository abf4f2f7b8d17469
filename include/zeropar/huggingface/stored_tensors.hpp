#pragma once

// How the tensors in a model's files differ from its parameters.

#include <algorithm>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "zeropar/core/glob.hpp"
#include "zeropar/io/safetensors.hpp"
#include "zeropar/tensor/parameter.hpp"

namespace zeropar::detail {

struct StoredTensor {
  std::string name;
  std::vector<const ParameterRecord*> parts;  // alike, and stacked on their first dimension
  bool transposed = false;

  Shape shape() const {
    const Shape& part = parts.front()->shape;
    if (part.dims() == 0) return part;
    const Index rows = part[0] * std::ssize(parts);
    return transposed ? Shape{part[1], rows} : part.with(0, rows);
  }
};

/// GPT-2 stores its blocks' matrices as [in, out].
inline bool gpt_stores_transposed(const std::string& name) {
  return matches_any({"*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"}, name);
}

/// Those of the parameters under `prefix`, without it and without adapters. A GPT's q, k and v are
/// always stored as one.
inline std::vector<StoredTensor> stored_tensors(const std::deque<ParameterRecord>& parameters,
                                                const std::string& prefix, bool gpt) {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::size_t> places;
  for (const ParameterRecord& record : parameters) {
    if (record.in_adapter || !record.name.starts_with(prefix)) continue;
    std::string name = record.name.substr(prefix.size());
    for (const std::string part : {".q_proj.", ".k_proj.", ".v_proj."}) {
      if (const std::size_t at = name.rfind(part); gpt && at != std::string::npos)
        name.replace(at, part.size(), ".c_attn.");
    }
    const auto [place, added] = places.try_emplace(name, tensors.size());
    if (added) tensors.push_back({name, {}, gpt && gpt_stores_transposed(name)});
    tensors[place->second].parts.push_back(&record);
  }
  require(!tensors.empty(), "the model has no parameter whose name starts with \"", prefix, '"');
  return tensors;
}

inline HostTensor<float> transposed(const HostTensor<float>& matrix) {
  constexpr Index band = 32;  // of rows, so that both sides stay in the cache
  const Index rows = matrix.shape()[0];
  const Index columns = matrix.shape()[1];
  HostTensor<float> result({columns, rows});
  for (Index first = 0; first < rows; first += band) {
    for (Index c = 0; c < columns; ++c) {
      for (Index r = first; r < std::min(rows, first + band); ++r)
        result[(c * rows) + r] = matrix[(r * columns) + c];
    }
  }
  return result;
}

/// A file's tensors as a `WeightSource` of parameters. It holds at most one transposed tensor.
class StoredSource {
 public:
  /// Throws if a tensor is missing or has another shape.
  StoredSource(const Safetensors& file, const std::vector<StoredTensor>& tensors) : file_(file) {
    for (const StoredTensor& tensor : tensors) {
      require(file.shape(tensor.name) == tensor.shape(), file.path(), ": ", tensor.name, " is ",
              file.shape(tensor.name), ", but the model needs ", tensor.shape());
      for (std::size_t part = 0; part < tensor.parts.size(); ++part) {
        names_.push_back(tensor.parts[part]->name);
        homes_[names_.back()] = {&tensor, static_cast<Index>(part)};
      }
    }
  }

  const std::vector<std::string>& names() const { return names_; }
  const Shape& shape(const std::string& name) const {
    return homes_.at(name).tensor->parts[0]->shape;
  }

  void read(const std::string& name, Index first, Index count, float* to) const {
    const auto [tensor, part] = homes_.at(name);
    first += part * shape(name).elements();
    if (!tensor->transposed) return file_.read(tensor->name, first, count, to);
    if (turned_ != tensor) {
      values_ = HostTensor<float>(tensor->shape());
      file_.read(tensor->name, 0, values_.size(), values_.data());
      values_ = transposed(values_);
      turned_ = tensor;
    }
    std::copy_n(values_.data() + first, count, to);
  }

 private:
  struct Home {
    const StoredTensor* tensor;
    Index part;
  };

  const Safetensors& file_;
  std::vector<std::string> names_;
  std::map<std::string, Home> homes_;
  mutable const StoredTensor* turned_ = nullptr;
  mutable HostTensor<float> values_;
};

}  // namespace zeropar::detail
