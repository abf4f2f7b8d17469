#pragma once

// Taps are side outputs: tensors that leave a model besides its result, so that the model's code
// need not pass them along.

#include <algorithm>
#include <memory_resource>
#include <vector>

#include "zeropar/tensor/tape.hpp"

namespace zeropar {

/// Lists the inner tensors of a model that an `Observer` keeps. Both lists count from 0.
struct WatchList {
  /// State 0 is the first block's input, and state i + 1 the output of block i.
  std::vector<Index> states{};
  /// The queries and keys of these calls of `attention`.
  std::vector<Index> attentions{};
};

namespace detail {

/// One side output, with its placement and dtype as run-time values.
struct Tap {
  enum class Kind : std::uint8_t {
    state,
    queries,
    keys,
    balance,
    dropped,
    probabilities,
    choices,
    load
  };

  Kind kind;
  Index ordinal;
  Shape shape;
  Placement placement;
  DType dtype;
  Index elements;
  Buffer value;
  NodeRef node;

  float factor = 1.0F;  // of an attention's scores, or of a balance loss
  Index count = 0;      // the head size, a balance loss's samples, or the choices that were made
  bool causal = false;
  Buffer spans{};  // of an attention's documents
};

/// Says which side outputs a forward pass keeps, and counts the calls so far. Restoring an earlier
/// copy makes a recomputed region repeat its side outputs.
struct Watch {
  const WatchList* list = nullptr;
  Index states = 0, attentions = 0;
  bool balances = true;

  /// Each counts a call.
  bool wants_state() { return wants(&WatchList::states, states++); }
  bool wants_attention() { return wants(&WatchList::attentions, attentions++); }

 private:
  bool wants(std::vector<Index> WatchList::* kind, Index ordinal) const {
    return list != nullptr && std::count((list->*kind).begin(), (list->*kind).end(), ordinal) > 0;
  }
};

/// A list in a pool's recycled memory, which closures can share.
template <class Item>
using PooledList = std::shared_ptr<std::pmr::vector<Item>>;

template <class Item>
PooledList<Item> pooled_list(MemoryPool& memory) {
  return std::allocate_shared<std::pmr::vector<Item>>(
      std::pmr::polymorphic_allocator<>(&memory.host_objects()));
}

}  // namespace detail
}  // namespace zeropar
