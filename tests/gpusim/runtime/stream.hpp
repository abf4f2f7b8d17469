// Streams and the work that waits in them.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "memory/access.hpp"

namespace gpusim {

/// What an operation has at hand while it runs.
struct Execution {
  Access memory;
  StampPtr stamp;
  const Clock& clock;

  /// Checks the accesses so far against other streams. The scheduler does so after each step.
  void commit() { memory.commit(stamp, clock); }
};

/// Returns true when the operation has finished; one that waits for a peer is called again.
using Step = std::function<bool(Execution&)>;

/// An operation that can be issued: once by a call, or once per launch of a graph that captured it.
struct Work {
  std::string name;
  std::function<Step()> issue;  // empty for an operation that only orders others
};

/// Completes when an operation has.
struct Marker {
  bool complete = false;
  Clock clock;
  std::chrono::steady_clock::time_point time;
};
using MarkerPtr = std::shared_ptr<Marker>;

struct Capture;

struct Stream {
  struct Operation {
    std::string name;
    Step step;
    std::vector<MarkerPtr> after;
    std::shared_ptr<const Clock> host_clock;  // what the host had waited for when it issued this
    MarkerPtr done;
    StampPtr stamp;  // set when it starts
  };

  std::size_t id = 0;
  int device = 0;
  bool is_legacy = false;
  bool is_per_thread = false;
  bool is_blocking = false;
  int priority = 0;

  std::deque<Operation> queue;
  Clock clock;
  MarkerPtr tail;  // of the operation issued last

  std::shared_ptr<Capture> capture;
  std::size_t last_captured_node = 0;
};
using StreamPtr = std::shared_ptr<Stream>;

}  // namespace gpusim
