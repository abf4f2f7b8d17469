#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/engine/batch.hpp"
#include "zeropar/io/token_files.hpp"

namespace zeropar {

/// Chooses what happens to an example with more tokens than the row length.
enum class LongExample : std::uint8_t {
  refuse,
  truncate,  // keeps its first tokens, or skips it if none of them has a label
  skip,
};

/// A batch whose rows each hold several examples. `ends` is 1 at the last position of each example
/// and 0 elsewhere, so `documents(micro.ends, 1)` stops attention from crossing between them.
template <class X, class Y, class Ends>
struct PackedBatch {
  X x;
  Y y;
  Ends ends;
};

/// The sample type of `PackedSamples`.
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

/// A dataset that packs complete examples into rows of a fixed length. An example of n tokens takes
/// n - 1 positions, since its last token is only a label. The rest of a row is padding, with id 0
/// and ignored labels.
class PackedSamples {
 public:
  /// `examples` are ranges of the tokens of `files`, such as `files.documents()`. `files` must
  /// outlive the dataset. Throws if an example is too long under `LongExample::refuse`, or if no
  /// example is left.
  PackedSamples(const TokenFiles& files, std::vector<Range> examples, Index length,
                LongExample long_example = LongExample::refuse)
      : PackedSamples(files, std::move(examples), 1, length, long_example) {}
  /// Packs preference pairs for `dpo_loss`. A pair counts as one example, so `length` must hold
  /// both of its texts. Truncation shortens the longer text first.
  PackedSamples(const TokenFiles& files, const std::same_as<std::vector<Preference>> auto& pairs,
                Index length, LongExample long_example = LongExample::refuse)
      : PackedSamples(files, texts_of(pairs), 2, length, long_example) {}
  template <class Examples>
  PackedSamples(const TokenFiles&&, const Examples&, Index,
                LongExample = LongExample::refuse) = delete;

  Index size() const { return std::ssize(row_starts_) - 1; }
  /// `examples` counts those in the rows. `long_examples` counts those that were truncated or
  /// skipped for their length.
  Index examples() const { return std::ssize(texts_) / texts_per_example_; }
  Index long_examples() const { return long_examples_; }
  /// Returns how many examples are in no row, because they were skipped or have nothing to predict.
  Index left_out() const { return left_out_; }
  /// Returns the fraction of all positions that is padding.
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
      const Range text = texts_[detail::to_size(i)];
      const Index positions = text.size() - 1;
      files_.read(text.begin, positions, sample.x.data() + at);
      files_.read_labels(text.begin + 1, positions, sample.y.data() + at);
      at += positions;
      sample.ends.data()[at - 1] = 1;
    }
    return sample;
  }

  std::string identity() const {
    std::uint64_t hash = 0;
    for (const Range text : texts_) {
      hash = detail::mixed_into(detail::mixed_into(hash, text.begin), text.end);
    }
    return detail::concat(examples(), " examples with fingerprint ", hash, " in rows of length ",
                          length_, " from ", files_.size(), " tokens with fingerprint ",
                          files_.fingerprint());
  }

 private:
  PackedSamples(const TokenFiles& files, std::vector<Range> texts, Index texts_per_example,
                Index length, LongExample long_example)
      : files_(files), length_(length), texts_per_example_(texts_per_example) {
    detail::require(length > 0, "a sample needs a positive length, not ", length);
    shorten(texts, long_example);
    detail::require(!texts.empty(), files.paths().front(), " has no example of 2 to ", length,
                    " tokens", long_examples_ > 0 ? " with a label among them" : "");
    pack(texts);
  }

  static std::vector<Range> texts_of(const std::vector<Preference>& pairs) {
    std::vector<Range> texts;
    texts.reserve(2 * pairs.size());
    for (const Preference& pair : pairs) texts.insert(texts.end(), {pair.chosen, pair.rejected});
    return texts;
  }

  template <class Texts>
  auto example_in(Texts& texts, Index example) const {
    return std::span(texts).subspan(detail::to_size(example * texts_per_example_),
                                    detail::to_size(texts_per_example_));
  }

  static Index tokens_of(std::span<const Range> example) {
    return example.front().size() + (example.size() > 1 ? example.back().size() : 0);
  }

  bool has_label(Range text) const {
    std::vector<Token> labels(detail::to_size(std::max<Index>(0, text.size() - 1)));
    files_.read_labels(text.begin + 1, std::ssize(labels), labels.data());
    return std::ranges::any_of(labels, [](Token label) { return label != ignored_label; });
  }

  /// Returns whether each of its texts still has something to train.
  bool truncate(std::span<Range> example) const {
    const Index all = tokens_of(example);
    for (Range& text : example) {
      const Index room = std::max(length_ / texts_per_example_, length_ - (all - text.size()));
      text.end = std::min(text.end, text.begin + room);
    }
    return std::ranges::all_of(example, [&](Range text) { return has_label(text); });
  }

  void shorten(std::vector<Range>& texts, LongExample long_example) {
    const Index count = std::ssize(texts) / texts_per_example_;
    Index longest = 0, kept = 0;
    for (Index i = 0; i < count; ++i) {
      const std::span<Range> example = example_in(texts, i);
      longest = std::max(longest, tokens_of(example));
      if (tokens_of(example) > length_) {
        ++long_examples_;
        if (long_example != LongExample::truncate || !truncate(example)) continue;
      }
      if (std::ranges::any_of(example, [](Range text) { return text.size() < 2; })) continue;
      if (kept < i) std::ranges::copy(example, example_in(texts, kept).begin());
      ++kept;
    }
    detail::require(
        long_examples_ == 0 || long_example != LongExample::refuse, files_.paths().front(), ": ",
        long_examples_, " of ", count, " examples are longer than ", length_, " tokens",
        texts_per_example_ > 1 ? ", counting both texts of a pair" : "", "; use a length of ",
        longest,
        " (--seq), or truncate or skip them (--long-examples, or the LongExample argument in C++)");
    left_out_ = count - kept;
    texts.resize(detail::to_size(kept * texts_per_example_));
  }

  void pack(const std::vector<Range>& texts) {
    std::vector<Index> sizes(texts.size() / detail::to_size(texts_per_example_));
    for (Index i = 0; i < std::ssize(sizes); ++i)
      sizes[detail::to_size(i)] = tokens_of(example_in(texts, i)) - texts_per_example_;
    positions_ = std::accumulate(sizes.begin(), sizes.end(), Index{0});
    const std::vector<Index> row_of = detail::best_fit_rows(sizes, length_);

    // A counting sort by row, from the back, leaves each row's start in its place.
    row_starts_.resize(detail::to_size(*std::max_element(row_of.begin(), row_of.end()) + 2));
    for (const Index row : row_of) row_starts_[detail::to_size(row)] += texts_per_example_;
    std::partial_sum(row_starts_.begin(), row_starts_.end(), row_starts_.begin());
    texts_.resize(texts.size());
    for (std::size_t i = texts.size(); i-- > 0;) {
      const Index row = row_of[i / detail::to_size(texts_per_example_)];
      texts_[detail::to_size(--row_starts_[detail::to_size(row)])] = texts[i];
    }
  }

  const TokenFiles& files_;
  Index length_;
  Index texts_per_example_;
  std::vector<Range> texts_;       // row by row
  std::vector<Index> row_starts_;  // within `texts_`, and then its size
  Index long_examples_ = 0, left_out_ = 0, positions_ = 0;
};

}  // namespace zeropar
