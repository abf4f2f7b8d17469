#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/hosted/parameter.hpp"
#include "zeropar/nn/model_description.hpp"

namespace zeropar::detail {

/// Throws unless `count` elements at `data` can be used by the device's kernels.
template <class Device>
void require_usable(const Device& device, const void* data, Index count, DType dtype,
                    const char* part, std::string_view name) {
  if (count == 0) return;
  require(data != nullptr, "the pointer to the ", part, " of ", name, " is null");
  require(reinterpret_cast<std::uintptr_t>(data) % to_size(size_of(dtype)) == 0,
          "the pointer to the ", part, " of ", name, " is not aligned for ", dtype);
  const auto* bytes = static_cast<const std::byte*>(data);
  require(device.holds(bytes) && device.holds(bytes + (count * size_of(dtype)) - 1), "the ", count,
          " elements of the ", part, " of ", name, " do not lie on ", device.describe());
}

/// Checks the caller's parameters, and declares a record for each that is not tied to an earlier
/// one.
class Registry {
 public:
  struct Entry {
    BorrowedParameter given;  // with its defaults filled in
    ParameterRecord* record;
    /// The first entry with the same gradient memory, which may be this one.
    std::size_t gradient_owner;
  };

  /// With `in_place`, the records keep pointing at the caller's weights.
  template <class Device>
  void fill(ModelDescription& model, const std::vector<BorrowedParameter>& parameters,
            const Device& device, bool in_place, int moments) {
    require(!parameters.empty(), "there are no parameters to optimize");
    for (BorrowedParameter given : parameters) {
      require(!given.name.empty(), "parameter ", entries_.size(), " of the list has no name");
      require(indices_.emplace(given.name, entries_.size()).second, "the name ", given.name,
              " is registered twice; tied weights need a name each");
      require(given.moments.empty() || std::ssize(given.moments) == moments, given.name,
              " comes with ", given.moments.size(), " moments, but the optimizer has ", moments);
      if (given.block.empty()) given.block = given.name;
      given.gradient_dtype = given.gradient_dtype.value_or(given.dtype);
      blocks_[given.block].push_back(entries_.size());
      ParameterRecord& record = record_for(model, given);
      if (in_place) record.borrowed = given.weights;
      model.settings().push_back(
          {"the buffer " + given.name,
           concat(record.name != given.name ? "tied to " + record.name + " " : "", "in block ",
                  given.block, " with ", given.moments.size(), " moments",
                  given.master != nullptr ? " and master weights" : ""),
           Setting::training});
      entries_.push_back({std::move(given), &record, entries_.size()});
      check_memory(entries_.back(), device, in_place);
    }
  }

  const std::vector<Entry>& entries() const { return entries_; }
  const Entry& operator[](std::string_view name) const { return entries_[index_of(name)]; }

  std::size_t index_of(std::string_view name) const {
    const auto found = indices_.find(name);
    require(found != indices_.end(), "no parameter is registered as \"", name,
            "\"; the names look like ", entries_.back().given.name);
    return found->second;
  }

  const std::vector<std::size_t>& members_of(std::string_view block) const {
    const auto found = blocks_.find(block);
    require(found != blocks_.end(), "there is no block \"", block, "\"; the blocks look like ",
            entries_.back().given.block);
    return found->second;
  }

  /// For a gradient that was not registered.
  void require_apart_from_weights(const void* gradient, Index bytes, std::string_view name) const {
    const auto begin = reinterpret_cast<std::uintptr_t>(gradient);
    for (auto at = std::make_reverse_iterator(extents_.lower_bound(begin + to_size(bytes)));
         at != extents_.rend() && at->second.end > begin; ++at) {
      const Entry& other = entries_[at->second.entry];
      require(at->second.is_gradient || other.record->borrowed == nullptr,
              "the memory of the gradient of ", name, " overlaps that of the weights of ",
              other.given.name);
    }
  }

 private:
  struct Extent {
    std::uintptr_t end;
    std::size_t entry;
    bool is_gradient;
  };

  ParameterRecord& record_for(ModelDescription& model, const BorrowedParameter& given) const {
    const int rank = given.shape.dims();
    require(!given.split_dim || (*given.split_dim >= -rank && *given.split_dim < rank), given.name,
            " is ", given.shape, ", so it has no dimension ", given.split_dim.value_or(0));
    const auto same = extents_.find(reinterpret_cast<std::uintptr_t>(given.weights));
    if (same != extents_.end() && !same->second.is_gradient) {
      const Entry& first = entries_[same->second.entry];
      if (is_alike(given, first.given)) {
        require(given.trainable == first.given.trainable, given.name, " is tied to ",
                first.given.name, ", but only one of them is trainable");
        return *first.record;
      }
    }
    const Placement placement = given.split_dim
                                    ? Placement{Placement::Kind::shard, *given.split_dim}
                                    : Replicate::placement;
    ParameterRecord& record = model.declare(given.name, given.block, given.shape, {}, placement, 1);
    record.dtype = given.dtype;
    record.trainable = given.trainable;
    record.may_be_unsaved = given.may_be_unsaved;
    return record;
  }

  static bool is_alike(const BorrowedParameter& a, const BorrowedParameter& b) {
    return a.dtype == b.dtype && a.split_dim == b.split_dim &&
           (a.split_dim ? a.shape == b.shape : a.shape.elements() == b.shape.elements());
  }

  template <class Device>
  void check_memory(Entry& entry, const Device& device, bool needs_weights) {
    const BorrowedParameter& given = entry.given;
    const Index count = entry.record->local_shape().elements();
    const auto check = [&](const void* data, DType dtype, const char* part) {
      require_usable(device, data, count, dtype, part, given.name);
    };
    if (given.master != nullptr) check(given.master, DType::fp32, "master weights");
    for (const float* moment : given.moments) check(moment, DType::fp32, "moments");
    if (needs_weights || given.weights != nullptr) {
      check(given.weights, given.dtype, "weights");
      claim(entry, given.weights, count * size_of(given.dtype), false);
    }
    if (given.gradient == nullptr) return;
    check(given.gradient, *given.gradient_dtype, "gradient");
    claim(entry, given.gradient, count * size_of(*given.gradient_dtype), true);
  }

  /// Only tied names may share memory, and only all of it.
  void claim(Entry& entry, const void* data, Index bytes, bool is_gradient) {
    if (bytes == 0) return;
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    const Extent extent{begin + to_size(bytes), entries_.size() - 1, is_gradient};
    const auto after = extents_.lower_bound(extent.end);
    if (after == extents_.begin() || std::prev(after)->second.end <= begin) {
      extents_.emplace(begin, extent);
      return;
    }
    const auto& [other_begin, other] = *std::prev(after);
    const Entry& earlier = entries_[other.entry];
    const auto part = [](bool gradient) { return gradient ? "gradient" : "weights"; };
    require(earlier.record == entry.record && other.is_gradient == is_gradient &&
                other_begin == begin && other.end == extent.end,
            "the memory of the ", part(is_gradient), " of ", entry.given.name,
            " overlaps that of the ", part(other.is_gradient), " of ", earlier.given.name,
            "; only tied parameters, of one dtype and size, may share memory");
    if (is_gradient) entry.gradient_owner = other.entry;
  }

  std::vector<Entry> entries_;
  std::map<std::string, std::size_t, std::less<>> indices_;
  std::map<std::string, std::vector<std::size_t>, std::less<>> blocks_;
  std::map<std::uintptr_t, Extent> extents_;  // by first address
};

}  // namespace zeropar::detail
