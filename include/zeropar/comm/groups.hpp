#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "zeropar/comm/communicator.hpp"
#include "zeropar/comm/mesh.hpp"

namespace zeropar {

/// Ranks that communicate together, as one of them sees it.
struct Group {
  Axis axis;                 // that it lies along; a group over both dp and cp counts as dp
  std::vector<int> members;  // ranks of the job, ascending
  int index;                 // of this rank among them
  std::size_t id;            // among the groups of this rank

  int size() const { return static_cast<int>(members.size()); }
};

namespace detail {

/// The groups that one rank belongs to, and their communicators.
template <Backend B>
class Groups {
 public:
  /// Collective over `world`, which must outlive this.
  Groups(const Mesh& mesh, Communicator<B>& world) : world_(world) {
    alone_ = &record(Axis::dp, {world.rank()});
    for (const Axis axis : all_axes) {
      const std::vector<int> line = mesh.peers(world.rank(), {axis});
      lines_[static_cast<std::size_t>(axis)] =
          line.size() > 1 ? &connect(axis, line) : &record(axis, line);
    }
    replicas_ = mesh.cp == 1   ? &along(Axis::dp)
                : mesh.dp == 1 ? &along(Axis::cp)
                               : &connect(Axis::dp, mesh.peers(world.rank(), {Axis::dp, Axis::cp}));
    experts_ = &run_of(along(Axis::dp), mesh.ep);
    const int share = mesh.index(world.rank(), Axis::dp) % mesh.ep;
    expert_replicas_ = &part_of(*replicas_, [&](int member) {
      return mesh.index(replicas_->members[to_size(member)], Axis::dp) % mesh.ep == share;
    });
  }

  const Group& along(Axis axis) const { return *lines_[static_cast<std::size_t>(axis)]; }

  /// The ranks that train the same parameters on different data: dp times cp.
  const Group& replicas() const { return *replicas_; }
  /// The ep ranks that hold all experts between them, and the replicas that hold this rank's.
  const Group& experts() const { return *experts_; }
  const Group& expert_replicas() const { return *expert_replicas_; }

  // The first request for each of the following is collective over the whole job, and needs idle
  // streams.

  /// This rank's run of `length` neighbours within `whole`.
  const Group& run_of(const Group& whole, int length) {
    const Group*& known = runs_[{whole.id, length}];
    if (known == nullptr)
      known = &part_of(whole, [&](int member) { return member / length == whole.index / length; });
    return *known;
  }

  /// The members of `whole` that have this rank's place in each run of `length`.
  const Group& across_runs_of(const Group& whole, int length) {
    const Group*& known = across_[{whole.id, length}];
    if (known == nullptr)
      known = &part_of(whole, [&](int member) { return member % length == whole.index % length; });
    return *known;
  }

  /// This rank's peers on these pipeline stages, or itself alone if it is on none of them.
  const Group& on_stages(const std::vector<int>& stages) {
    const Group& line = along(Axis::pp);
    if (stages.size() == 1) return *alone_;
    if (stages.size() == line.members.size()) return line;
    const Group*& known = stage_sets_[stages];
    if (known != nullptr) return *known;
    const auto listed = [&](int stage) { return std::count(stages.begin(), stages.end(), stage); };
    known = &connect(Axis::pp, listed(line.index) > 0 ? select(line, listed) : alone_->members);
    return *known;
  }

  Communicator<B>& communicator(const Group& group) const { return *communicators_[group.id]; }

 private:
  template <class Keep>
  static std::vector<int> select(const Group& group, const Keep& keep) {
    std::vector<int> members;
    for (int m = 0; m < group.size(); ++m) {
      if (keep(m)) members.push_back(group.members[to_size(m)]);
    }
    return members;
  }

  template <class Keep>
  const Group& part_of(const Group& whole, const Keep& keep) {
    const std::vector<int> members = select(whole, keep);
    return members.size() == 1        ? *alone_
           : members == whole.members ? whole
                                      : connect(Axis::dp, members);
  }

  const Group& record(Axis axis, const std::vector<int>& members) {
    const auto index = std::find(members.begin(), members.end(), world_.rank()) - members.begin();
    communicators_.emplace_back();
    return groups_.emplace_back(Group{axis, members, static_cast<int>(index), groups_.size()});
  }

  const Group& connect(Axis axis, const std::vector<int>& members) {
    const Group& group = record(axis, members);
    communicators_.back() = world_.subgroup(members);
    return group;
  }

  Communicator<B>& world_;
  std::deque<Group> groups_;
  std::vector<std::unique_ptr<Communicator<B>>> communicators_;  // by id
  const Group* alone_;
  const Group* replicas_;
  const Group* experts_;
  const Group* expert_replicas_;
  std::array<const Group*, all_axes.size()> lines_{};
  std::map<std::pair<std::size_t, int>, const Group*> runs_, across_;
  std::map<std::vector<int>, const Group*> stage_sets_;
};

}  // namespace detail
}  // namespace zeropar
