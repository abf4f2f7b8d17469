#pragma once

#include <torch/nn/module.h>

#include <cstring>
#include <string>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/interop/torch/inventory.hpp"

namespace zeropar::detail {

/// A module's buffers, such as a batch norm's statistics, stay each rank's own. For checkpoints,
/// each has a frozen parameter that takes the first rank's values before a save.
class ModuleBuffers {
 public:
  /// Adds those parameters to `list`.
  void describe(torch::nn::Module& module, torch::Device device,
                std::vector<BorrowedParameter>& list) {
    for (const auto& item : module.named_buffers()) {
      const torch::Tensor& buffer = item.value();
      if (!buffer.defined() || buffer.numel() == 0 || buffer.layout() != torch::kStrided) continue;
      const torch::Tensor values = as_floats(buffer);
      const Entry& entry = entries_.emplace_back(
          Entry{item.key(), buffer, values, values.to(device, torch::kFloat, false, true)});
      list.push_back(borrowed(entry.name, entry.parameter, "the buffers"));
      list.back().may_be_unsaved = true;
    }
  }

  /// At stage 3 the optimizer has shards of its own.
  void free_parameters() {
    for (Entry& entry : entries_) entry.parameter.reset();
  }

  /// Collective. Only what has changed is written, so that frozen weights are still stored once.
  template <class Sharded>
  void store(Sharded& sharded) {
    for (Entry& entry : entries_) {
      std::string bytes;
      if (sharded.rank().index() == 0 && entry.has_its_size()) {
        const torch::Tensor values = as_floats(entry.buffer);
        if (!values.equal(entry.stored))
          bytes.assign(static_cast<const char*>(values.data_ptr()), values.nbytes());
      }
      bytes = sharded.rank().first_text(bytes, "a buffer");
      if (bytes.empty()) continue;
      HostTensor<float> values({entry.stored.numel()});
      std::memcpy(values.data(), bytes.data(), bytes.size());
      sharded.assign(entry.name, values);
      std::memcpy(entry.stored.data_ptr(), bytes.data(), bytes.size());
    }
  }

  /// Collective.
  template <class Sharded>
  void restore(Sharded& sharded) {
    for (Entry& entry : entries_) {
      const HostTensor<float> values = sharded.weights(entry.name);
      std::memcpy(entry.stored.data_ptr(), values.data(), entry.stored.nbytes());
      if (!entry.has_its_size()) continue;
      const torch::Tensor own = entry.buffer.variable_data();
      const torch::Tensor flat =
          fits_a_float(own) ? entry.stored : entry.stored.to(torch::kByte).view(own.scalar_type());
      own.copy_(flat.view(own.sizes()));
    }
  }

 private:
  static bool fits_a_float(const torch::Tensor& buffer) {
    return buffer.is_floating_point() && buffer.element_size() <= bytes_of<float>;
  }

  /// A copy on the host, with a float for each element, or else for each byte.
  static torch::Tensor as_floats(const torch::Tensor& buffer) {
    const torch::Tensor flat = buffer.detach().cpu().contiguous().view(-1);
    return (fits_a_float(flat) ? flat : flat.view(torch::kByte)).to(torch::kFloat, false, true);
  }

  struct Entry {
    std::string name;
    torch::Tensor buffer, stored, parameter;

    /// One that has been resized is a cache, and is left alone.
    bool has_its_size() const {
      return buffer.numel() * (fits_a_float(buffer) ? 1 : buffer.element_size()) == stored.numel();
    }
  };

  std::vector<Entry> entries_;
};

}  // namespace zeropar::detail
