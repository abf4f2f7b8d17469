#pragma once

// How the tensors in a model's files differ from its parameters.

#include <algorithm>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "zeropar/core/glob.hpp"
#include "zeropar/huggingface/family.hpp"
#include "zeropar/io/safetensors.hpp"
#include "zeropar/tensor/parameter.hpp"

namespace zeropar::detail {

inline constexpr std::string_view head_weight = "lm_head.weight";

struct StoredTensor {
  std::string name;
  std::vector<const ParameterRecord*> parts;  // stacked on their first dimension
  bool transposed = false;

  Shape shape() const {
    const Shape& part = parts.front()->shape;
    if (part.dims() == 0) return part;
    Index rows = 0;
    for (const ParameterRecord* record : parts) rows += record->shape[0];
    return transposed ? Shape{part[1], rows} : part.with(0, rows);
  }

  /// A stack of experts has a dimension more, and the same order.
  bool fits(const Shape& stored) const {
    const bool by_expert = parts.size() > 1 && stored.dims() == 3;
    return (by_expert ? Shape{stored.before(2), stored[2]} : stored) == shape();
  }
};

/// GPT-2 stores its blocks' matrices as [in, out].
inline bool gpt_stores_transposed(const std::string& name) {
  return matches_any({"*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"}, name);
}

/// A GPT's q, k and v are always stored as one.
inline Spelling gpt_spelling() {
  return {{{".q_proj.", ".c_attn."}, {".k_proj.", ".c_attn."}, {".v_proj.", ".c_attn."}}};
}

/// Those of the parameters under `prefix`, without it and without adapters.
inline std::vector<StoredTensor> stored_tensors(const std::deque<ParameterRecord>& parameters,
                                                const std::string& prefix, const Spelling& spelled,
                                                bool gpt) {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::size_t> places;
  for (const ParameterRecord& record : parameters) {
    if (!record.is_of_base_model() || !record.name.starts_with(prefix)) continue;
    const std::string name = spelled(record.name.substr(prefix.size()));
    const auto [place, added] = places.try_emplace(name, tensors.size());
    if (added) tensors.push_back({name, {}, gpt && gpt_stores_transposed(name)});
    tensors[place->second].parts.push_back(&record);
  }
  require(!tensors.empty(), "the model has no parameter whose name starts with \"", prefix, '"');
  return tensors;
}

/// The tensor from its parts' values, which `values_of(index)` gives.
template <class Values>
HostTensor<float> stacked(const StoredTensor& tensor, const Values& values_of) {
  if (tensor.parts.size() == 1) return values_of(0);
  HostTensor<float> all(StoredTensor{"", tensor.parts}.shape());
  float* next = all.data();
  for (std::size_t part = 0; part < tensor.parts.size(); ++part) {
    const HostTensor<float> values = values_of(part);
    next = std::copy(values.begin(), values.end(), next);
  }
  return all;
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
      require(tensor.fits(file.shape(tensor.name)), file.path(), ": ", tensor.name, " is ",
              file.shape(tensor.name), ", but the model needs ", tensor.shape());
      Index first = 0;
      for (const ParameterRecord* part : tensor.parts) {
        names_.push_back(part->name);
        homes_[part->name] = {&tensor, part, first};
        first += part->shape.elements();
      }
    }
  }

  const std::vector<std::string>& names() const { return names_; }
  bool has(const std::string& name) const { return homes_.contains(name); }
  const Shape& shape(const std::string& name) const { return homes_.at(name).part->shape; }

  void read(const std::string& name, Index first, Index count, float* to) const {
    const StoredTensor* tensor = homes_.at(name).tensor;
    first += homes_.at(name).first;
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
    const ParameterRecord* part;
    Index first;  // of its elements, in the tensor
  };

  const Safetensors& file_;
  std::vector<std::string> names_;
  std::map<std::string, Home> homes_;
  mutable const StoredTensor* turned_ = nullptr;
  mutable HostTensor<float> values_;
};

}  // namespace zeropar::detail
