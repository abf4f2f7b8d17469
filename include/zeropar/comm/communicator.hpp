#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "zeropar/backend/backend.hpp"

namespace zeropar {

/// One rank's part in a collective. Reductions are sums.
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
/// A send and its receive involve only their two ranks, match in the order issued, and agree in
/// count, dtype and subject. Nothing is buffered: a send may not end until its receive has begun.
/// NCCL does not promise that one part of a launch ends before the others' peers have come, so a
/// schedule must not depend on that.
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

/// For messages.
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

  /// Issues `calls` to `stream` as one launch. Every member issues the same calls in the same
  /// order. Or else all of `calls` are sends and receives, which then advance together. The buffers
  /// must live until the stream has passed them.
  virtual void run(std::span<const Collective> calls, typename B::Stream& stream) = 0;

  /// Every rank calls this, each with the ascending `members` of its own subgroup.
  virtual std::unique_ptr<Communicator> subgroup(std::span<const int> members) = 0;

  /// Ends the job: peers that wait, now or later, get an exception. The first cause is kept.
  virtual void abort(const std::exception_ptr& cause) noexcept = 0;

  /// Null if its collectives can be part of a graph.
  virtual const char* why_not_capturable() const = 0;

  /// Whether the transport itself starts the launches of all subgroups in the order of their issue,
  /// so that they cannot deadlock when they are on different streams.
  virtual bool orders_launches() const { return false; }

  /// Whether it is the caller's, who may run collectives of other communicators on the same GPU.
  virtual bool is_borrowed() const { return false; }

  /// The transport's name, for a rank whose groups do or do not overlap.
  virtual std::string describe(bool /*groups_overlap*/) const { return "an unnamed transport"; }
};

}  // namespace zeropar
