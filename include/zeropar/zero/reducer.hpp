#pragma once

#include <array>
#include <span>
#include <vector>

#include "zeropar/backend/convert.hpp"
#include "zeropar/zero/setup.hpp"

namespace zeropar::detail {

/// The reduction of one flat buffer's gradients to their owners.
struct Reduction {
  const Flat* flat;
  float* whole;  // this rank's contribution, which is overwritten; `owned` may lie within it
  Held owned;
  bool adds;  // to what `owned` holds
};

/// Sums gradients over ranks in `reduce_dtype`, overlapped with computation if the options allow.
template <Backend B>
class Reducer {
 public:
  explicit Reducer(const ZeroSetup<B>& zero)
      : rank_(zero.rank),
        shardings_{&zero.sharding, &zero.expert_sharding},
        dtype_(zero.options.reduce_dtype),
        scatters_(zero.options.reduce_scatter),
        lane_(rank_, *zero.options.overlap && rank_.groups().replicas().size() > 1) {}

  bool overlaps() const { return lane_.overlaps(); }
  bool holds_memory() const { return !wires_.empty(); }

  /// Reduces the gradients to their owners, with one launch per sharding group.
  void to_owners(std::span<const Reduction> reductions) {
    for (const Sharding* sharding : shardings_)
      to_owners(*sharding, those_of(sharding, reductions));
  }

  /// All-reduces among the ranks that own the same shard. It reads only `flat` and `owned`.
  void across_copies(std::span<const Reduction> reductions) {
    for (const Sharding* sharding : shardings_)
      across_copies(*sharding, those_of(sharding, reductions));
  }

  /// Makes the compute stream wait for all launched reductions.
  void join() {
    lane_.join();
    wires_.clear();
  }

 private:
  struct Part {
    std::byte* data;
    DType dtype;
  };

  std::span<const Reduction> those_of(const Sharding* sharding, std::span<const Reduction> all) {
    chosen_.clear();
    for (const Reduction& r : all) {
      if (r.flat->sharding == sharding) chosen_.push_back(r);
    }
    return chosen_;
  }

  void to_owners(const Sharding& sharding, std::span<const Reduction> reductions) {
    const bool travels = sharding.shards.size() > 1;
    parts_.clear();
    for (const Reduction& r : reductions) {
      const Flat& flat = *r.flat;
      const DType dtype = travels ? dtype_ : DType::fp32;
      std::byte* whole = wire(reinterpret_cast<std::byte*>(r.whole), DType::fp32, dtype, flat.size);
      const bool direct = travels && scatters_ && !r.adds && r.owned.dtype == dtype;
      parts_.push_back(
          {direct ? r.owned.at(0) : whole + (flat.owned.begin * size_of(dtype)), dtype});
      if (!travels) continue;
      lane_.add(scatters_ ? Collective{Collective::Kind::reduce_scatter, parts_.back().data, whole,
                                       flat.owned.size(), dtype, flat.name.c_str()}
                          : Collective{Collective::Kind::all_reduce, whole, whole, flat.size, dtype,
                                       flat.name.c_str()});
    }
    lane_.launch(sharding.shards);
    for (std::size_t i = 0; i < reductions.size(); ++i) settle(reductions[i], parts_[i], travels);
  }

  void across_copies(const Sharding& sharding, std::span<const Reduction> reductions) {
    if (sharding.copies.size() == 1) return;
    parts_.clear();
    for (const Reduction& r : reductions) {
      const Index count = r.flat->owned.size();
      std::byte* part = wire(r.owned.at(0), r.owned.dtype, dtype_, count);
      parts_.push_back({part, dtype_});
      lane_.add({Collective::Kind::all_reduce, part, part, count, dtype_, r.flat->name.c_str()});
    }
    lane_.launch(sharding.copies);
    for (std::size_t i = 0; i < reductions.size(); ++i) {
      const Reduction& r = reductions[i];
      convert(lane_.stream(), r.owned.at(0), r.owned.dtype, parts_[i].data, dtype_,
              r.flat->owned.size());
    }
  }

  /// Returns `values` in the dtype that is sent: the same memory, or a converted copy.
  std::byte* wire(std::byte* values, DType from, DType to, Index count) {
    if (from == to) return values;
    wires_.push_back(rank_.memory().allocate(count * size_of(to), Use::buffers));
    convert(lane_.follow(), wires_.back().data(), to, values, from, count);
    return wires_.back().data();
  }

  /// Puts the sum that has arrived into `owned`, adding in fp32.
  void settle(const Reduction& r, Part part, bool followed) {
    if (part.data == r.owned.at(0)) return;
    typename B::Stream& stream = followed ? lane_.stream() : lane_.follow();
    const Index count = r.flat->owned.size();
    float* wide = r.whole + r.flat->owned.begin;
    convert(stream, wide, DType::fp32, part.data, part.dtype, count);
    if (r.adds && r.owned.dtype == DType::fp32) {
      return stream.run(kernels::Add<float>{r.owned.floats(), r.owned.floats(), wide, count});
    }
    if (r.adds) accumulate(stream, wide, r.owned.at(0), r.owned.dtype, count);
    convert(stream, r.owned.at(0), r.owned.dtype, wide, DType::fp32, count);
  }

  Rank<B>& rank_;
  std::array<const Sharding*, 2> shardings_;
  DType dtype_;
  bool scatters_;
  Lane<B> lane_;
  std::vector<Reduction> chosen_;
  std::vector<Part> parts_;
  std::vector<Buffer> wires_;
};

}  // namespace zeropar::detail
