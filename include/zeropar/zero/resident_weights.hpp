#pragma once

#include <vector>

#include "zeropar/zero/setup.hpp"

namespace zeropar::detail {

/// Weights that every rank holds in full: all weights at stages 0 to 2, and the persistent ones at
/// stage 3. After an update, the ranks all-gather the ranges that they own.
template <Backend B>
class ResidentWeights {
 public:
  explicit ResidentWeights(const ZeroSetup<B>& zero)
      : partition_(zero.partition),
        shards_(&zero.sharding.shards),
        bucket_(zero.options.gather_bucket.value_or(0)),
        lane_(zero.rank, *zero.options.overlap) {
    for (const Flat& flat : partition_.flats()) {
      whole_.push_back(
          flat.gathered ? Buffer() : zero.allocate(flat.size, flat.dtype, Use::parameters).buffer);
    }
  }

  Buffer value(const ParameterRecord& record) const {
    return whole_[partition_.flat_of(record).index].at(partition_.offset_of(record) *
                                                       size_of(record.dtype));
  }

  Held owned(const Flat& flat) const {
    return {whole_[flat.index].at(flat.owned.begin * size_of(flat.dtype)), flat.dtype};
  }

  void publish(const Flat& flat) {
    if (flat.gathered || flat.sharding->shards.size() == 1) return;
    if (shards_ != &flat.sharding->shards) launch();
    shards_ = &flat.sharding->shards;
    lane_.add({Collective::Kind::all_gather, whole_[flat.index].data(), owned(flat).at(0),
               flat.owned.size(), flat.dtype, flat.name.c_str()});
    waiting_ += flat.size;
    if (waiting_ >= bucket_) launch();
  }

  void await_published() {
    launch();
    lane_.join();
  }

 private:
  void launch() {
    lane_.launch(*shards_);
    waiting_ = 0;
  }

  const Partition& partition_;
  const Group* shards_;  // of the flat buffers that are waiting
  Index bucket_;
  Index waiting_ = 0;
  Lane<B> lane_;
  std::vector<Buffer> whole_;
};

}  // namespace zeropar::detail
