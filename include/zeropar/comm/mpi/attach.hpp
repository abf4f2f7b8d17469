#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <string>

#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/mpi/mpi.hpp"
#include "zeropar/comm/mpi/post.hpp"
#include "zeropar/comm/rank.hpp"

namespace zeropar {

/// The options of `attach` for an MPI communicator.
struct MpiAttachOptions {
  /// The allocator of the rank's memory. By default, memory is mapped from the operating system.
  Allocator allocator{};
  /// The default is data parallelism over the whole communicator.
  std::optional<Mesh> mesh{};
  /// How long a rank waits for its peers in one collective before it fails.
  std::chrono::milliseconds deadline = std::chrono::minutes(10);
  /// The number of CPU threads per rank. 0 divides the cores evenly among the ranks.
  int threads = 0;
};

namespace detail {

template <Backend B>
class MpiAttachment {
 public:
  MpiAttachment(MPI_Comm communicator, const MpiAttachOptions& options)
      : session_(communicator, checked_deadline(options.deadline, "attach")), post_(session_) {
    const ProcessPlace& place = session_.place();
    std::string no_greeting;
    Roster roster = draw_up_roster(post_, place, no_greeting, options.deadline);
    std::ranges::sort(roster.ranks, {}, &Roster::Entry::process);  // the caller's numbering
    const Roster::Entry mine = roster[place.process];
    monitor_.emplace(post_, std::move(roster), place.process, options.deadline, /*audits=*/false);
    try {
      const Mesh mesh = options.mesh.value_or(Mesh{.dp = place.size});
      mesh.validate();
      device_.emplace(DeviceOptions{.local_ranks = mine.local_ranks,
                                    .threads = options.threads,
                                    .cores = std::max(mine.cores, 1)},
                      options.allocator);
      rank_.emplace(mesh, *device_, std::make_unique<Mpi<B>>(session_, *monitor_));
    } catch (...) {
      monitor_->abort(std::current_exception());
      throw;
    }
    // MPI_Finalize begins by deleting these attributes, so the rank may outlive it.
    const auto on_deletion = [](MPI_Comm, int, void* self, void*) {
      static_cast<MpiAttachment*>(self)->leave();
      return MPI_SUCCESS;
    };
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_deletion, &key_, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key_, this);
  }
  MpiAttachment(const MpiAttachment&) = delete;
  MpiAttachment& operator=(const MpiAttachment&) = delete;

  ~MpiAttachment() {
    if (left_) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

  Rank<B>& rank() { return *rank_; }

 private:
  void leave() noexcept {
    left_ = true;
    try {
      require(std::uncaught_exceptions() == exceptions_, "the caller of rank ", monitor_->rank(),
              " has thrown an exception");
      rank_->synchronize();
      monitor_->part();
      session_.free_copy();
      fail("rank ", monitor_->rank(), " cannot communicate after MPI_Finalize");
    } catch (...) {
      monitor_->abort(std::current_exception());  // from here on nothing calls MPI
      rank_->drain();
    }
  }

  MpiSession session_;
  MpiPost post_;
  std::optional<Monitor> monitor_;
  std::optional<typename B::Device> device_;
  std::optional<Rank<B>> rank_;
  int key_ = MPI_KEYVAL_INVALID;
  int exceptions_ = std::uncaught_exceptions();
  bool left_ = false;
};

}  // namespace detail

/// Creates a rank on a duplicate of your MPI communicator, as an alternative to `launch`. It keeps
/// its MPI rank number. Creating and destroying it are both collective. If it still exists at
/// MPI_Finalize, it disconnects there.
template <Backend B = Cpu>
std::shared_ptr<Rank<B>> attach(MPI_Comm communicator, const MpiAttachOptions& options = {}) {
  const auto attachment = std::make_shared<detail::MpiAttachment<B>>(communicator, options);
  return {attachment, &attachment->rank()};
}

}  // namespace zeropar
