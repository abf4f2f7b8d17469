#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "zeropar/backend/backend.hpp"

namespace zeropar {

/// Describes one rank's call of a collective. Reductions are sums. In the table, `size` is the
/// number of members, and `rank` is this one's index.
///
/// | kind           | reads        | writes       | in place when             |
/// |----------------|--------------|--------------|---------------------------|
/// | all_reduce     | count        | count        | to == from                |
/// | reduce_scatter | count * size | count        | to == from + rank * count |
/// | all_gather     | count        | count * size | from == to + rank * count |
/// | all_to_all     | count * size | count * size | never                     |
/// | send           | count        |              |                           |
/// | receive        |              | count        |                           |
///
/// A send and its receive involve only their two ranks. They are matched in the order of issue, and
/// must agree in count, dtype and subject. Nothing is buffered, so a send might not finish until
/// its receive has begun. With NCCL, one transfer of a launch might not finish until the peers of
/// all its other transfers have arrived, and a schedule must allow for that.
struct Collective {
  enum class Kind : std::uint8_t {
    all_reduce,
    reduce_scatter,
    all_gather,
    all_to_all,
    send,
    receive
  };

  Kind kind = Kind::all_reduce;
  void* to = nullptr;
  const void* from = nullptr;
  Index count = 0;  // elements
  DType dtype = DType::fp32;
  const char* subject = "";  // what is moved, for errors and traces; must outlive the work
  int peer = 0;              // of a send or receive: another member of the communicator

  bool is_transfer() const { return kind == Kind::send || kind == Kind::receive; }
};

/// Returns the collective's name, such as "all-reduce".
inline std::string to_string(Collective::Kind kind) {
  switch (kind) {
    case Collective::Kind::all_reduce: return "all-reduce";
    case Collective::Kind::reduce_scatter: return "reduce-scatter";
    case Collective::Kind::all_gather: return "all-gather";
    case Collective::Kind::send: return "send";
    case Collective::Kind::receive: return "receive";
    case Collective::Kind::all_to_all: break;
  }
  return "all-to-all";
}

inline std::string to_string(const Collective& call) {
  return detail::concat(call.kind, " of ", call.count, " ", call.dtype, " elements (", call.subject,
                        ")");
}

namespace detail {

/// Whether two ranks' calls are parts of one operation.
inline bool fits(const Collective& a, const Collective& b) {
  const bool kinds = a.is_transfer() ? b.is_transfer() && a.kind != b.kind : a.kind == b.kind;
  return kinds && a.count == b.count && a.dtype == b.dtype &&
         std::string_view(a.subject) == b.subject;
}

/// Checks one launch by member `rank` of `size`, and tells whether it is a group of transfers.
inline bool are_transfers(std::span<const Collective> calls, int rank, int size) {
  for (const Collective& call : calls) {
    require(call.is_transfer() == calls.front().is_transfer(), "one launch cannot hold both ",
            calls.front(), " and ", call);
    require(!call.is_transfer() || (call.peer >= 0 && call.peer < size && call.peer != rank),
            "member ", rank, " of a group of ", size, " issued ", call, " with the peer ",
            call.peer, ", which is not another member");
  }
  return !calls.empty() && calls.front().is_transfer();
}

}  // namespace detail

/// A transport between ranks. It is an interface rather than a template parameter, so that a model
/// is compiled once however its ranks are started.
template <Backend B>
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  virtual int size() const = 0;
  virtual int rank() const = 0;

  /// Issues `calls` to `stream` as one launch. If they are collectives, every member must issue the
  /// same calls in the same order. Otherwise they must all be sends and receives, which then
  /// progress concurrently. The buffers must stay alive until the stream has finished the calls.
  virtual void run(std::span<const Collective> calls, typename B::Stream& stream) = 0;

  /// Creates a communicator for a subgroup. Every rank calls this, each with the `members` of its
  /// own subgroup in ascending order.
  virtual std::unique_ptr<Communicator> subgroup(std::span<const int> members) = 0;

  /// Fails the job: peers that are waiting, or that wait later, get an exception. Only the first
  /// cause is kept.
  virtual void abort(const std::exception_ptr& cause) noexcept = 0;

  /// Returns why its collectives cannot be captured in a graph, or null if they can.
  virtual const char* why_not_capturable() const = 0;

  /// Returns whether the transport itself starts the launches of all subgroups in the order of
  /// issue. Launches on different streams then cannot deadlock.
  virtual bool orders_launches() const { return false; }

  /// Returns whether the communicator belongs to the caller, who may also run collectives of other
  /// communicators on the same GPU.
  virtual bool is_borrowed() const { return false; }

  /// Returns the transport's name for logs. The argument says whether this rank's groups may
  /// communicate concurrently.
  virtual std::string describe(bool /*groups_overlap*/) const { return "an unnamed transport"; }
};

}  // namespace zeropar
