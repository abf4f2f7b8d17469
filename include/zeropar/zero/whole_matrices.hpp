#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "zeropar/zero/update_plan.hpp"

namespace zeropar::detail {

/// Runs rules such as Muon's, which need a full matrix. Each matrix's update direction is gathered
/// to one owner, transformed there, and sent back to the ranks that update a part of it. It is
/// gathered over ZeRO's shards first and over tp second. The owners are spread over all these ranks
/// and their copies.
template <Backend B>
class WholeMatrices {
 public:
  /// Flats are taken in rounds, so that only some directions exist at once. A round has about two
  /// matrices for each rank.
  explicit WholeMatrices(const UpdatePlan<B>& plan)
      : zero_(plan.state().setup()), tp_(zero_.rank.groups().along(Axis::tp)) {
    const Index ranks = Index{tp_.size()} * zero_.rank.groups().replicas().size();
    std::map<const Sharding*, std::vector<double>> loads;
    Round round;
    for (const auto& shard : plan.shards()) {
      for (const Flat::Slot& slot : shard.flat->slots) {
        const GroupUpdate<B>& rule = plan.rule().rule_for(*slot.record);
        if (rule.reach == Reach::matrix) round.matrices.push_back({shard.flat, slot, &rule});
      }
      ++round.shards.end;
      const bool is_last = round.shards.end == std::ssize(plan.shards());
      if (!is_last && std::ssize(round.matrices) < 2 * ranks) continue;
      assign_owners(round.matrices, loads);
      rounds_.push_back(std::exchange(round, {{round.shards.end, round.shards.end}}));
    }
  }

  std::size_t rounds() const { return rounds_.size(); }
  /// Returns the range of the plan's shards that belong to a round.
  Range shards_of(std::size_t round) const { return rounds_[round].shards; }

  /// `directions` has the owned range of each of the round's flat buffers, by the buffer's index.
  void transform(std::size_t round, const std::vector<Held>& directions) {
    for (const Sharding* sharding : std::array{&zero_.sharding, &zero_.expert_sharding}) {
      const auto for_each = [&](const Group* group, const auto& visit) {
        for (Matrix& matrix : rounds_[round].matrices) {
          if (matrix.flat->sharding == sharding) visit(matrix);
        }
        if (group != nullptr) zero_.rank.communicate(*group, calls_, zero_.rank.stream());
        calls_.clear();
      };
      for_each(&sharding->shards, [&](Matrix& m) { trade_with_shards(m, directions, false); });
      for_each(&tp_, [&](Matrix& m) { trade_with_tp(m, false); });
      for_each(nullptr, [&](Matrix& m) { transform_own(m); });
      for_each(&tp_, [&](Matrix& m) { trade_with_tp(m, true); });
      for_each(&sharding->shards, [&](Matrix& m) { trade_with_shards(m, directions, true); });
      for_each(&sharding->copies, [&](Matrix& m) { share_with_copies(m, directions); });
      for_each(nullptr, [](Matrix& m) { m.local = m.gathered = {}; });
    }
  }

 private:
  struct Matrix {
    const Flat* flat;
    Flat::Slot slot;
    const GroupUpdate<B>* rule;
    int copy = 0, shard = 0, tp = 0;  // of its owner
    Buffer local{};                   // this rank's whole tp shard
    Buffer gathered{};                // on the owner: all tp shards, one after another

    const ParameterRecord& record() const { return *slot.record; }
    double work() const {
      const Index rows = record().shape[0] / record().parts, columns = record().shape[1];
      return times(record().shape.elements(), std::min(rows, columns));
    }
  };

  struct Round {
    Range shards{};
    std::vector<Matrix> matrices{};
  };

  /// The largest matrix goes to the rank with the least work so far, and so on.
  void assign_owners(std::vector<Matrix>& matrices,
                     std::map<const Sharding*, std::vector<double>>& loads) const {
    std::ranges::sort(matrices, std::greater{},
                      [](const Matrix& m) { return std::pair(m.work(), m.record().index); });
    for (Matrix& matrix : matrices) {
      const Sharding& sharding = *matrix.flat->sharding;
      std::vector<double>& load = loads[&sharding];
      load.resize(to_size(Index{sharding.copies.size()} * sharding.shards.size() * tp_.size()));
      const auto owner = static_cast<int>(std::ranges::min_element(load) - load.begin());
      load[to_size(owner)] += matrix.work();
      matrix.tp = owner % tp_.size();
      matrix.shard = owner / tp_.size() % sharding.shards.size();
      matrix.copy = owner / tp_.size() / sharding.shards.size();
    }
  }

  static bool holds_tp_shard(const Matrix& m) {
    return m.flat->sharding->copies.index == m.copy && m.flat->sharding->shards.index == m.shard;
  }

  Buffer allocate(Index count) const {
    return zero_.rank.memory().template allocate<float>(count, Use::buffers);
  }

  void add(const Matrix& m, bool sends, float* data, Index count, int peer) {
    if (count == 0) return;
    calls_.push_back({sends ? Collective::Kind::send : Collective::Kind::receive,
                      sends ? nullptr : data, sends ? data : nullptr, count, DType::fp32,
                      m.record().name.c_str(), peer});
  }

  /// Where this rank's piece of the matrix lies in its flat buffer's direction.
  std::span<float> own_piece(const Matrix& m, const std::vector<Held>& directions) const {
    const OwnedPiece piece = zero_.partition.owned_piece(m.record());
    return {directions[m.flat->index].floats(piece.offset), to_size(piece.local.size())};
  }

  void trade_with_shards(Matrix& m, const std::vector<Held>& directions, bool returns) {
    const Group& shards = m.flat->sharding->shards;
    const bool takes_part = returns || m.flat->split || tp_.index == m.tp;
    if (m.flat->sharding->copies.index != m.copy || !takes_part) return;
    const std::span<float> mine = own_piece(m, directions);
    if (shards.index != m.shard) return add(m, !returns, mine.data(), std::ssize(mine), m.shard);
    if (!returns) m.local = allocate(m.slot.range.size());
    for (int peer = 0; peer < shards.size(); ++peer) {
      const Range owned = share_of(m.flat->size, shards.size(), peer);
      const Index begin = std::max(owned.begin, m.slot.range.begin);
      const Index count = std::min(owned.end, m.slot.range.end) - begin;
      if (count <= 0) continue;
      float* part = m.local.template data<float>() + (begin - m.slot.range.begin);
      if (peer != shards.index) {
        add(m, returns, part, count, peer);
      } else {
        zero_.rank.stream().run(kernels::Copy{
            returns ? mine.data() : part, returns ? part : mine.data(), count * bytes_of<float>});
      }
    }
  }

  /// A tp rank's share of the dimension that is split, within one segment.
  Range split_of(const ParameterRecord& record, int rank) const {
    return share_of(record.shape[*record.split_dim] / record.segments, tp_.size(), rank);
  }
  /// Returns the number of matrix elements per index of the range that `split_of` returns.
  static Index slice_of(const ParameterRecord& record) {
    return record.shape.elements() / record.shape[*record.split_dim] * record.segments;
  }

  void trade_with_tp(Matrix& m, bool returns) {
    if (!holds_tp_shard(m) || (!m.flat->split && !returns)) return;
    const Index count = m.slot.range.size();
    if (tp_.index != m.tp) {
      if (!m.local) m.local = allocate(count);
      return add(m, !returns, m.local.template data<float>(), count, m.tp);
    }
    if (m.flat->split && !returns) m.gathered = allocate(m.record().shape.elements());
    for (int peer = 0; peer < tp_.size(); ++peer) {
      if (peer == m.tp) continue;
      const std::span<float> part = tp_shard(m, peer);
      add(m, returns, part.data(), std::ssize(part), peer);
    }
  }

  /// Returns where the owner keeps the tp shard of `rank`.
  std::span<float> tp_shard(const Matrix& m, int rank) const {
    if (!m.flat->split || rank == m.tp)
      return {m.local.template data<float>(), to_size(m.slot.range.size())};
    const Range split = split_of(m.record(), rank);
    const Index slice = slice_of(m.record());
    return {m.gathered.template data<float>() + (split.begin * slice),
            to_size(split.size() * slice)};
  }

  void transform_own(const Matrix& m) const {
    if (!holds_tp_shard(m) || tp_.index != m.tp) return;
    const ParameterRecord& record = m.record();
    if (!m.flat->split)
      return m.rule->transform(zero_.rank, record, m.local.template data<float>());
    const Buffer whole = allocate(record.shape.elements());
    const auto copy_shards = [&](bool returns) {
      const Index inner = record.shape.after(*record.split_dim) * bytes_of<float>;
      const Index pitch = record.shape[*record.split_dim] / record.segments * inner;
      const Index runs = record.shape.elements() * bytes_of<float> / pitch;
      for (int rank = 0; rank < tp_.size(); ++rank) {
        const Range split = split_of(record, rank);
        void* outer = whole.data() + (split.begin * inner);
        void* part = tp_shard(m, rank).data();
        const Index run = split.size() * inner;
        zero_.rank.stream().run(returns ? kernels::Copy{part, outer, run, runs, run, pitch}
                                        : kernels::Copy{outer, part, run, runs, pitch, run});
      }
    };
    copy_shards(false);
    m.rule->transform(zero_.rank, record, whole.data<float>());
    copy_shards(true);
  }

  void share_with_copies(const Matrix& m, const std::vector<Held>& directions) {
    const Group& copies = m.flat->sharding->copies;
    const std::span<float> mine = own_piece(m, directions);
    if (copies.index != m.copy) return add(m, false, mine.data(), std::ssize(mine), m.copy);
    for (int peer = 0; peer < copies.size(); ++peer) {
      if (peer != m.copy) add(m, true, mine.data(), std::ssize(mine), peer);
    }
  }

  ZeroSetup<B> zero_;
  const Group& tp_;
  std::vector<Round> rounds_;
  std::vector<Collective> calls_;
};

}  // namespace zeropar::detail
