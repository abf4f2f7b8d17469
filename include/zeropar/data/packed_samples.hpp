#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/engine/batch.hpp"
#include "zeropar/io/token_files.hpp"

namespace zeropar {

/// What becomes of an example that has more tokens than a row has positions.
enum class LongExample : std::uint8_t {
  refuse,
  truncate,  // to its first tokens
  skip,
};

/// Rows of several examples. `ends` is 1 at the last position of each example and 0 elsewhere, so
/// `documents(micro.ends, 1)` keeps them apart.
template <class X, class Y, class Ends>
struct PackedBatch {
  X x;
  Y y;
  Ends ends;
};

/// What `PackedSamples` gives.
using PackedTokens = PackedBatch<HostTensor<Token>, HostTensor<Token>, HostTensor<Token>>;

namespace detail {

/// The row of each item, by best fit from the largest down. Rows are numbered in the order of their
/// first items. Resumed runs rely on the result, so it must never change.
inline std::vector<Index> best_fit_rows(const std::vector<Index>& sizes, Index capacity) {
  std::map<Index, std::vector<std::size_t>, std::greater<>> items_by_size;
  for (std::size_t item = 0; item < sizes.size(); ++item)
    items_by_size[sizes[item]].push_back(item);

  std::vector<Index> row_of(sizes.size());
  std::map<Index, std::vector<Index>> rows_by_room;
  Index rows = 0;
  for (const auto& [size, items] : items_by_size) {
    for (const std::size_t item : items) {
      Index room = capacity;
      if (const auto tightest = rows_by_room.lower_bound(size); tightest != rows_by_room.end()) {
        room = tightest->first;
        row_of[item] = tightest->second.back();
        tightest->second.pop_back();
        if (tightest->second.empty()) rows_by_room.erase(tightest);
      } else {
        row_of[item] = rows++;
      }
      if (room > size) rows_by_room[room - size].push_back(row_of[item]);
    }
  }

  std::vector<Index> numbers(to_size(rows), -1);
  Index numbered = 0;
  for (Index& row : row_of) {
    Index& number = numbers[to_size(row)];
    if (number < 0) number = numbered++;
    row = number;
  }
  return row_of;
}

}  // namespace detail

/// A dataset whose samples are rows of whole examples. An example of n tokens takes n - 1
/// positions, since its last token is only a label. The rest of a row is padding, with id 0 and
/// ignored labels.
class PackedSamples {
 public:
  /// `examples` are ranges of the tokens of `files`, such as `files.documents()`, and `files` must
  /// outlive this. Throws if an example is refused for its length, or if none is left.
  PackedSamples(const TokenFiles& files, std::vector<Range> examples, Index length,
                LongExample long_example = LongExample::refuse)
      : files_(files), length_(length) {
    detail::require(length > 0, "a sample needs a positive length, not ", length);
    shorten(examples, long_example);
    detail::require(!examples.empty(), files.paths().front(), " has no example of 2 to ", length,
                    " tokens");
    pack(examples);
  }
  PackedSamples(const TokenFiles&&, std::vector<Range>, Index,
                LongExample = LongExample::refuse) = delete;

  Index size() const { return std::ssize(row_starts_) - 1; }
  /// How many examples the rows hold, and how many were truncated or skipped.
  Index examples() const { return std::ssize(examples_); }
  Index long_examples() const { return long_examples_; }
  /// The share of all positions that is padding.
  double padding() const {
    return 1.0 - (static_cast<double>(positions_) / static_cast<double>(size() * length_));
  }

  PackedTokens operator[](Index row) const {
    detail::require(row >= 0 && row < size(), "there are ", size(), " rows, so no row ", row);
    const HostTensor<Token> zeros({length_});
    PackedTokens sample{zeros, zeros, zeros};
    std::fill(sample.y.begin(), sample.y.end(), ignored_label);
    Index at = 0;
    for (Index i = row_starts_[detail::to_size(row)]; i < row_starts_[detail::to_size(row + 1)];
         ++i) {
      const Range example = examples_[detail::to_size(i)];
      const Index positions = example.size() - 1;
      files_.read(example.begin, positions, sample.x.data() + at);
      files_.read_labels(example.begin + 1, positions, sample.y.data() + at);
      at += positions;
      sample.ends.data()[at - 1] = 1;
    }
    return sample;
  }

  std::string identity() const {
    std::uint64_t hash = 0;
    for (const Range example : examples_) {
      hash = detail::mixed_into(detail::mixed_into(hash, example.begin), example.end);
    }
    return detail::concat(examples(), " examples with fingerprint ", hash, " in rows of length ",
                          length_, " from ", files_.size(), " tokens with fingerprint ",
                          files_.fingerprint());
  }

 private:
  void shorten(std::vector<Range>& examples, LongExample long_example) {
    Index longest = 0;
    for (Range& example : examples) {
      longest = std::max(longest, example.size());
      if (example.size() <= length_) continue;
      ++long_examples_;
      example.end = example.begin + (long_example == LongExample::truncate ? length_ : 0);
    }
    detail::require(long_examples_ == 0 || long_example != LongExample::refuse,
                    files_.paths().front(), ": ", long_examples_, " of ", examples.size(),
                    " examples are longer than ", length_, " tokens; use a length of ", longest,
                    " (--seq), or truncate or skip them with --long-examples (LongExample)");
    std::erase_if(examples, [](Range example) { return example.size() < 2; });
  }

  void pack(const std::vector<Range>& examples) {
    std::vector<Index> sizes(examples.size());
    std::transform(examples.begin(), examples.end(), sizes.begin(),
                   [](Range example) { return example.size() - 1; });
    positions_ = std::accumulate(sizes.begin(), sizes.end(), Index{0});
    const std::vector<Index> row_of = detail::best_fit_rows(sizes, length_);

    // A counting sort by row, from the back, leaves each row's start in its place.
    row_starts_.resize(detail::to_size(*std::max_element(row_of.begin(), row_of.end()) + 2));
    for (const Index row : row_of) ++row_starts_[detail::to_size(row)];
    std::partial_sum(row_starts_.begin(), row_starts_.end(), row_starts_.begin());
    examples_.resize(examples.size());
    for (std::size_t i = examples.size(); i-- > 0;)
      examples_[detail::to_size(--row_starts_[detail::to_size(row_of[i])])] = examples[i];
  }

  const TokenFiles& files_;
  Index length_;
  std::vector<Range> examples_;    // row by row
  std::vector<Index> row_starts_;  // within `examples_`, and then its size
  Index long_examples_ = 0, positions_ = 0;
};

}  // namespace zeropar
