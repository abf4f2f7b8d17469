#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "zeropar/zero/setup.hpp"

namespace zeropar::detail {

/// A rank's shards of the weights in e4m3, so that stage 3 gathers half the bytes. They are rounded
/// once per step, with scales that the owners of a matrix agree on.
template <Backend B>
class RoundedShards {
 public:
  explicit RoundedShards(const ZeroSetup<B>& zero)
      : zero_(zero),
        codes_(zero.partition.flats().size()),
        withdrawn_(codes_.size()),
        matrix_of_(zero.partition.parameters()) {
    for (const Flat& flat : zero.partition.flats()) {
      if (!flat.in_fp8) continue;
      codes_[flat.index] = allocate_cleared(zero.rank, flat.owned.size(), Use::parameters);
      const ParameterRecord* before = nullptr;
      for (const auto& [record, range] : flat.slots) {
        if (before == nullptr || record->follows != before) matrices_.push_back({&flat, range});
        matrices_.back().range.end = range.end;
        matrix_of_[to_size(record->index)] = matrices_.size() - 1;
        before = record;
      }
    }
    if (matrices_.empty()) return;
    scales_ = zero.rank.memory().allocate(std::ssize(matrices_) * scale_pitch, Use::buffers);
  }

  /// Returns the FP8 shard, or an empty buffer if this flat buffer is gathered unrounded.
  Buffer codes(const Flat& flat) const {
    return withdrawn_[flat.index] ? Buffer() : codes_[flat.index];
  }

  /// Stops rounding this flat buffer, because an operation needs its exact values in every step.
  /// The FP8 shard keeps its memory, which a captured step may still use.
  void withdraw(const Flat& flat) { withdrawn_[flat.index] = true; }

  /// Returns the scale of the `elements` values that start at this weight, or an empty buffer
  /// unless they are rounded with a single scale.
  Buffer scale(const ParameterRecord& record, Index elements) const {
    if (!codes(zero_.partition.flat_of(record))) return {};
    const std::size_t matrix = matrix_of_[to_size(record.index)];
    const Index end = zero_.partition.offset_of(record) + elements;
    return end <= matrices_[matrix].range.end ? scale_of(matrix) : Buffer();
  }

  /// `owned(flat)` gives a flat buffer's shard in bf16. Collective.
  template <class Owned>
  void round(const Owned& owned) {
    for (const Sharding* sharding : {&zero_.sharding, &zero_.expert_sharding}) {
      chosen_.clear();
      for (std::size_t m = 0; m < matrices_.size(); ++m) {
        if (matrices_[m].flat->sharding == sharding && codes(*matrices_[m].flat))
          chosen_.push_back(m);
      }
      if (!chosen_.empty()) round_chosen(sharding->shards, owned);
    }
  }

 private:
  static constexpr Index scale_pitch = 16;  // cuBLASLt needs each scale aligned to so many bytes.

  /// Weights that one product may take together, such as q, k and v, have one scale.
  struct Matrix {
    const Flat* flat;
    Range range;

    /// Returns the owned part of the matrix, relative to the start of the flat buffer's owned
    /// range.
    Range owned() const {
      const auto clamped = [&](Index at) {
        return std::clamp(at, flat->owned.begin, flat->owned.end) - flat->owned.begin;
      };
      return {clamped(range.begin), clamped(range.end)};
    }
  };

  Buffer scale_of(std::size_t matrix) const {
    return scales_.at(static_cast<Index>(matrix) * scale_pitch);
  }

  template <class Owned>
  void round_chosen(const Group& shards, const Owned& owned) {
    Rank<B>& rank = zero_.rank;
    const Index count = std::ssize(chosen_);
    const Buffer all = rank.memory().template allocate<float>(shards.size() * count, Use::buffers);
    float* const largest = all.data<float>();  // [shards, count]
    float* const mine = largest + (shards.index * count);
    const auto values = [&](const Matrix& matrix) {
      return owned(*matrix.flat).buffer.template data<BFloat16>() + matrix.owned().begin;
    };
    rank.stream().run(kernels::Clear{mine, count * bytes_of<float>});
    for (Index i = 0; i < count; ++i) {
      const Matrix& matrix = matrices_[chosen_[to_size(i)]];
      if (!matrix.owned().empty())
        rank.stream().run(kernels::FindLargest{mine + i, values(matrix), matrix.owned().size()});
    }
    rank.communicate(shards, {Collective::Kind::all_gather, largest, mine, count, DType::fp32,
                              "the weights' largest magnitudes"});
    for (Index i = 0; i < count; ++i) {
      const Matrix& matrix = matrices_[chosen_[to_size(i)]];
      const kernels::Fp8Codes to{
          codes(*matrix.flat).template data<std::uint8_t>() + matrix.owned().begin, nullptr,
          matrix.owned().size() / Partition::fp8_alignment, Partition::fp8_alignment};
      rank.stream().run(
          kernels::QuantizeFp8{to, scale_of(chosen_[to_size(i)]).template data<float>(),
                               values(matrix), e4m3, largest + i, shards.size(), count});
    }
  }

  ZeroSetup<B> zero_;
  std::vector<Buffer> codes_;           // by flat
  std::vector<bool> withdrawn_;         // by flat
  std::vector<std::size_t> matrix_of_;  // by parameter
  std::vector<Matrix> matrices_;
  std::vector<std::size_t> chosen_;
  Buffer scales_;
};

}  // namespace zeropar::detail
