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

/// A group of ranks that communicate together, as seen from one of its members.
struct Group {
  Axis axis;                 // the mesh axis that it spans; dp if it spans both dp and cp
  std::vector<int> members;  // the members' ranks in the job, ascending
  int index;                 // this rank's position in `members`
  std::size_t id;            // the group's number among this rank's groups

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
  /// `experts` is the ep ranks that together hold all experts. `expert_replicas` is the ranks that
  /// hold the same experts as this one.
  const Group& experts() const { return *experts_; }
  const Group& expert_replicas() const { return *expert_replicas_; }

  // The first request for each of the following is collective over the whole job, and needs idle
  // streams.

  /// Cuts `whole` into runs of `length` consecutive members, and returns this rank's run.
  const Group& run_of(const Group& whole, int length) {
    const Group*& known = runs_[{whole.id, length}];
    if (known == nullptr)
      known = &part_of(whole, [&](int member) { return member / length == whole.index / length; });
    return *known;
  }

  /// Returns the members of `whole` that have the same position as this rank in their run of
  /// `length`.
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
