#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "zeropar/backend/meta/meta.hpp"
#include "zeropar/comm/communicator.hpp"
#include "zeropar/comm/mesh.hpp"

namespace zeropar {

/// The collectives that a rank issued as one launch in a dry run. Their data pointers are null.
struct RecordedLaunch {
  Axis axis;  // the group's axis; if it spans several, the first of dp, tp, pp and cp
  const std::vector<int>* members;  // the group's ranks; a call's `peer` indexes this list
  std::vector<Collective> calls;
};

namespace detail {

/// A rank's launches in order. Most repeat, so each is kept once.
class LaunchLog {
 public:
  Index size() const { return std::ssize(order_); }
  const RecordedLaunch& operator[](Index i) const { return *order_[to_size(i)]; }

  const std::vector<int>& keep(std::vector<int> members) {
    return groups_.emplace_back(std::move(members));
  }

  void add(Axis axis, const std::vector<int>& members, std::span<const Collective> calls) {
    key_.clear();
    const auto put = [&](const auto& value) {
      key_.append(reinterpret_cast<const char*>(&value), sizeof value);
    };
    put(reinterpret_cast<std::uintptr_t>(&members));
    for (const Collective& call : calls) {
      put(call.kind), put(call.count), put(call.dtype), put(call.peer);
      (key_ += call.subject) += '\0';
    }
    auto known = distinct_.find(key_);
    if (known == distinct_.end()) {
      known = distinct_.emplace(key_, RecordedLaunch{axis, &members, {}}).first;
      for (const Collective& call : calls) {
        known->second.calls.push_back({call.kind, nullptr, nullptr, call.count, call.dtype,
                                       subjects_.emplace_back(call.subject).c_str(), call.peer});
      }
    }
    order_.push_back(&known->second);
  }

 private:
  std::deque<std::vector<int>> groups_;
  std::deque<std::string> subjects_;
  std::unordered_map<std::string, RecordedLaunch> distinct_;
  std::vector<const RecordedLaunch*> order_;
  std::string key_;
};

/// A communicator with no peers, which writes down what it is asked for.
class Recorder final : public Communicator<Meta> {
 public:
  Recorder(LaunchLog& log, const Mesh& mesh, std::vector<int> members, int job_rank)
      : log_(log), mesh_(mesh), members_(log.keep(std::move(members))), job_rank_(job_rank) {
    const auto spans = [&](Axis axis) {
      return std::any_of(members_.begin(), members_.end(), [&](int member) {
        return mesh.index(member, axis) != mesh.index(job_rank, axis);
      });
    };
    const auto* const found = std::find_if(all_axes.begin(), all_axes.end(), spans);
    if (found != all_axes.end()) axis_ = *found;
  }

  int size() const override { return static_cast<int>(members_.size()); }
  int rank() const override {
    return static_cast<int>(std::lower_bound(members_.begin(), members_.end(), job_rank_) -
                            members_.begin());
  }

  void run(std::span<const Collective> calls, Meta::Stream& stream) override {
    are_transfers(calls, rank(), size());
    log_.add(axis_, members_, calls);
    stream.launch();
  }

  std::unique_ptr<Communicator<Meta>> subgroup(std::span<const int> members) override {
    std::vector<int> job_ranks;
    for (const int m : members) job_ranks.push_back(members_[to_size(m)]);
    return std::make_unique<Recorder>(log_, mesh_, std::move(job_ranks), job_rank_);
  }

  void abort(const std::exception_ptr& /*cause*/) noexcept override {}
  const char* why_not_capturable() const override { return "a dry run has no graphs"; }

  /// An estimate puts the launches in one chain if its hardware needs that.
  bool orders_launches() const override { return true; }
  std::string describe(bool /*groups_overlap*/) const override { return "a dry run"; }

 private:
  LaunchLog& log_;
  Mesh mesh_;
  const std::vector<int>& members_;
  int job_rank_;
  Axis axis_ = Axis::dp;
};

}  // namespace detail
}  // namespace zeropar
