#pragma once

// Sequences of several documents, and plain ways to tell which token is in which.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "zeropar/backend/documents.hpp"
#include "zeropar/core/host_tensor.hpp"

namespace test {

/// Token ids [rows, length], in which `end` ends a document.
struct Packed {
  static constexpr zeropar::Token end = 9;

  zeropar::HostTensor<zeropar::Token> tokens{{0, 0}};

  Packed() = default;

  /// A row for each list of the positions that hold `end`, as far as those are inside it. The other
  /// ids are below `end`.
  Packed(zeropar::Index length, const std::vector<std::vector<zeropar::Index>>& ends)
      : tokens({std::ssize(ends), length}) {
    for (zeropar::Index i = 0; i < tokens.size(); ++i) {
      const auto& of_row = ends[zeropar::detail::to_size(i / length)];
      const bool last = std::find(of_row.begin(), of_row.end(), i % length) != of_row.end();
      tokens[i] = last ? end : static_cast<zeropar::Token>(((i * i) + (i / 5)) % end);
    }
  }

  /// No end at all; the first and the last token; consecutive ones; then documents that end with a
  /// tile of every size, and one token later or earlier.
  static Packed edge_cases(zeropar::Index length) {
    return {length,
            {{},
             {0, length - 1},
             {4, 5, 6, length - 3, length - 2},
             {31, 47, 63, 95, 127, 255},
             {16, 32, 64, 126, 128, 256}}};
  }

  zeropar::Index rows() const { return tokens.shape()[0]; }
  zeropar::Index length() const { return tokens.shape()[1]; }

  /// By the definition: no end lies at the earlier position, or between the two.
  bool together(zeropar::Index row, zeropar::Index a, zeropar::Index b) const {
    const zeropar::Token* ids = tokens.data() + (row * length());
    return std::count(ids + std::min(a, b), ids + std::max(a, b), end) == 0;
  }

  /// Calls `visit(row, begin, end)` for each document.
  template <class Visit>
  void for_each_document(const Visit& visit) const {
    for (zeropar::Index row = 0; row < rows(); ++row) {
      zeropar::Index begin = 0;
      for (zeropar::Index next = 1; next <= length(); ++next) {
        if (next < length() && together(row, next - 1, next)) continue;
        visit(row, begin, next);
        begin = next;
      }
    }
  }

  /// What `FindDocuments` must give.
  std::vector<zeropar::detail::kernels::Span> spans() const {
    std::vector<zeropar::detail::kernels::Span> all;
    for_each_document([&](zeropar::Index, zeropar::Index first, zeropar::Index last) {
      all.insert(all.end(), zeropar::detail::to_size(last - first),
                 {static_cast<std::int32_t>(first), static_cast<std::int32_t>(last)});
    });
    return all;
  }
};

}  // namespace test
