#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "zeropar/backend/documents.hpp"
#include "zeropar/comm/rank.hpp"

namespace zeropar {

/// Token sequences, which may differ in length.
using TokenRows = std::vector<std::vector<Token>>;

/// Stores the keys and values of growing sequences for `next_logits`. Each rank caches the
/// attention layers that it computes. A cache must not outlive its rank.
class KeyValueCache {
 public:
  /// No sequence may grow past `capacity` tokens.
  explicit KeyValueCache(Index capacity) : capacity_(capacity) {}

  Index capacity() const { return capacity_; }
  /// Returns whether the cache has been prefilled. The first pass prefills it with all but the last
  /// token of each row, and every later pass runs only the newest token.
  bool is_primed() const { return primed_; }

  // ---- For the step

  /// Tells the cache the current sequences. `rows` must stay alive until the next call.
  void advance_to(const TokenRows& rows) {
    detail::require(!primed_ || rows.size() == lengths_.size(), "a cache of ", lengths_.size(),
                    " sequences cannot continue ", rows.size());
    lengths_.resize(rows.size());
    longest_ = 1;
    for (std::size_t r = 0; r < rows.size(); ++r) {
      const Index length = std::ssize(rows[r]);
      detail::require(length >= 1 && length <= capacity_, "sequence ", r, " has ", length,
                      " tokens, but the cache takes 1 to ", capacity_);
      detail::require(!primed_ || length == lengths_[r] || length == lengths_[r] + 1, "sequence ",
                      r, " went from ", lengths_[r], " to ", length,
                      " tokens, but may only grow by one");
      lengths_[r] = length;
      longest_ = std::max(longest_, length);
    }
    rows_ = &rows;
    spans_ = {};
  }

  void mark_primed() { primed_ = true; }
  void begin_forward() { calls_ = 0; }

  // ---- For operations

  Index longest() const { return longest_; }

  /// Returns the cached keys and values for the next call of `attention`. They are empty until that
  /// layer has run on this rank.
  std::array<Buffer, 2>& next_layer() {
    if (calls_ == layers_.size()) layers_.emplace_back();
    return layers_[calls_++];
  }

  /// Returns one span per row, from the start of the current document to the cache's capacity. Both
  /// ends are relative to the row's newest token.
  template <Backend B>
  Buffer spans(Rank<B>& rank, std::optional<Token> end_of_document) {
    if (spans_ && spans_end_ == end_of_document) return spans_;
    std::vector<detail::kernels::Span> spans;
    for (const std::vector<Token>& row : *rows_) {
      const auto earlier = row.rbegin() + 1;
      const Index back = std::find(earlier, row.rend(), end_of_document) - earlier;
      spans.push_back({static_cast<std::int32_t>(-back),
                       static_cast<std::int32_t>(capacity_ - std::ssize(row) + 1)});
    }
    spans_ = rank.memory().template allocate<detail::kernels::Span>(std::ssize(spans));
    rank.stream().upload(spans_.data(), spans.data(),
                         std::ssize(spans) * bytes_of<detail::kernels::Span>);
    spans_end_ = end_of_document;
    return spans_;
  }

 private:
  Index capacity_;
  bool primed_ = false;
  const TokenRows* rows_ = nullptr;
  std::vector<Index> lengths_;
  Index longest_ = 1;
  std::vector<std::array<Buffer, 2>> layers_;
  std::size_t calls_ = 0;
  Buffer spans_;
  std::optional<Token> spans_end_;
};

}  // namespace zeropar
