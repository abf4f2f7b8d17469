#pragma once

#include <algorithm>
#include <vector>

#include "zeropar/tensor/tape.hpp"

namespace zeropar::detail {

/// A tensor that one pipeline chunk makes and a later one reads.
struct Crossing {
  int ordinal;
  int maker, last_reader;  // chunks
  Index elements;          // on one rank
  DType dtype;

  bool leaves(int chunk) const { return maker <= chunk && chunk < last_reader; }
  bool enters(int chunk) const { return leaves(chunk - 1); }
};

/// All tensors that cross a cut in one micro-batch, in the order in which they are created.
using Route = std::vector<Crossing>;

/// One chunk's buffers for a crossing tensor.
struct Parcel {
  Buffer value, gradient;
  NodeRef node;
};

/// Finds the tensors that cross a pipeline's cuts, and hands them over.
///
/// Every chunk runs the whole loss function, so tensors are created in the same order everywhere. A
/// shape-only pass records which chunk creates each tensor and which chunks read it. In a chunk's
/// real pass, a tensor that an earlier chunk computed is then created with the received buffer as
/// its value.
class Crossings {
 public:
  void trace(Route& route) {
    route.clear();
    start(&route, nullptr, 0);
  }

  /// `parcels` has one entry for each of `route`, with the values that enter `chunk`.
  void follow(Route& route, std::vector<Parcel>& parcels, int chunk) {
    start(&route, &parcels, chunk);
  }

  void finish() {
    if (tracing()) std::erase_if(*route_, [](const Crossing& c) { return !c.leaves(c.maker); });
    require_as_traced(parcels_ == nullptr || next_ == route_->size());
    stop();
  }

  void stop() { start(nullptr, nullptr, 0); }

  void made(const NodeRef& node, Buffer& value, Index elements, DType dtype, int chunk) {
    if (route_ == nullptr) return;
    node->ordinal = made_++;
    if (tracing()) return route_->push_back({node->ordinal, chunk, chunk, elements, dtype});
    if (next_ == route_->size() || (*route_)[next_].ordinal != node->ordinal) return;
    const Crossing& crossing = (*route_)[next_];
    Parcel& parcel = (*parcels_)[next_++];
    require_as_traced(crossing.maker == chunk && crossing.elements == elements);
    if (crossing.enters(active_)) {
      value = parcel.value;
    } else if (crossing.leaves(active_)) {
      parcel.value = value;
    } else {
      return;
    }
    parcel.node = node;
  }

  void read(const Node& node, const Buffer& value, int chunk) {
    if (route_ == nullptr || node.ordinal < 0) return;
    if (tracing()) {
      require_as_traced(node.ordinal < made_);
      Crossing& crossing = (*route_)[to_size(node.ordinal)];
      require(crossing.maker <= chunk, "a tensor that pipeline chunk ", crossing.maker,
              " makes is read in the earlier chunk ", chunk,
              ", but a pipeline only sends forwards; feed blocks only with what comes from the "
              "layers before them, enter a Bookmark where a second call starts, or use pp=1");
      crossing.last_reader = std::max(crossing.last_reader, chunk);
    } else {
      require_as_traced(chunk != active_ || static_cast<bool>(value));
    }
  }

 private:
  bool tracing() const { return route_ != nullptr && parcels_ == nullptr; }

  void start(Route* route, std::vector<Parcel>* parcels, int chunk) {
    route_ = route;
    parcels_ = parcels;
    active_ = chunk;
    made_ = 0;
    next_ = 0;
  }

  static void require_as_traced(bool condition) {
    require(condition,
            "under a pipeline the loss function is called several times for each micro-batch, but "
            "it did not run the same operations each time; remove its side effects");
  }

  Route* route_ = nullptr;
  std::vector<Parcel>* parcels_ = nullptr;
  int active_ = 0;
  int made_ = 0;
  std::size_t next_ = 0;
};

}  // namespace zeropar::detail
