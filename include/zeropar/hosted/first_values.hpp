#pragma once

#include <algorithm>
#include <vector>

#include "zeropar/engine/training_state.hpp"
#include "zeropar/hosted/registry.hpp"

namespace zeropar::detail {

/// The first replica's copy of an array of `record`, in fp32 on every rank. The others add -0, the
/// one value that no sum is changed by.
template <Backend B>
Buffer first_replica_of(Rank<B>& rank, const ParameterRecord& record, const void* data,
                        DType dtype) {
  const Index count = record.local_shape().elements();
  Buffer wide = rank.memory().template allocate<float>(count, Use::buffers);
  if (count == 0) return wide;
  const Group& replicas = rank.groups().replicas();
  const bool leads = replicas.index == 0 && (record.split_dim || rank.index(Axis::tp) == 0);
  if (leads && data != nullptr) {
    convert(rank.stream(), wide.data(), DType::fp32, data, dtype, count);
  } else {
    rank.stream().run(kernels::Fill{wide.data<float>(), count, leads ? 0.0F : -0.0F});
  }
  const Collective add{Collective::Kind::all_reduce, wide.data(), wide.data(), count, DType::fp32,
                       record.name.c_str()};
  rank.communicate(replicas, add);
  if (!record.split_dim) rank.communicate(Axis::tp, add);
  return wide;
}

/// Starts every rank from the weights and moments that the first replica has registered.
template <Backend B>
void take_first_values(TrainingState<B>& training, const Registry& registry) {
  Rank<B>& rank = training.rank();
  ShardedState<B>& state = training.state();
  for (const Flat& flat : state.partition().flats()) {
    for (const Flat::Slot& slot : flat.slots) {
      const ParameterRecord& record = *slot.record;
      const BorrowedParameter& given = registry[record.name].given;
      const auto take = [&](const void* data, DType dtype, const Held& states) {
        const Buffer wide = first_replica_of(rank, record, data, dtype);
        state.copy_in(record, wide.data<float>(), states);
      };
      given.master != nullptr ? take(given.master, DType::fp32, {})
                              : take(given.weights, given.dtype, {});
      const auto kept = to_size(training.update_plan()->rule().rule_for(record).states);
      for (std::size_t m = 0; m < std::min(given.moments.size(), kept) && record.trainable; ++m)
        take(given.moments[m], DType::fp32, training.update_plan()->shard_of(flat).states[m]);
    }
    state.publish(&flat);
  }
  rank.synchronize();  // the caller may free what it brought
  rank.memory().trim();
}

}  // namespace zeropar::detail
