#pragma once

// Where the documents of packed sequences begin and end, as kernels read it.

#include <cstdint>

#include "zeropar/core/attributes.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail::kernels {

/// The positions [begin, end).
struct alignas(8) Span {
  std::int32_t begin, end;

  ZEROPAR_HOST_DEVICE bool contains(std::int32_t at) const { return at >= begin && at < end; }

  /// The same positions, counted from `origin`.
  ZEROPAR_HOST_DEVICE Span from(Index origin) const {
    const auto shift = static_cast<std::int32_t>(origin);
    return {begin - shift, end - shift};
  }
};

/// The document of each position of whole sequences. With no `spans`, a sequence is one document.
struct DocumentTable {
  const Span* spans = nullptr;  // [samples, length]
  Index length = 0;

  ZEROPAR_HOST_DEVICE explicit operator bool() const { return spans != nullptr; }

  ZEROPAR_HOST_DEVICE Span at(Index sample, Index position) const {
    return spans[(sample * length) + position];
  }

  ZEROPAR_HOST_DEVICE Index position_in_document(Index sample, Index position) const {
    return spans == nullptr ? position : position - at(sample, position).begin;
  }
};

/// A query sees only keys of its own document, and within the window. The offsets say where an
/// attention's arrays lie in the whole sequences. Both functions count within those arrays, and may
/// reach outside them.
struct AttentionDocuments {
  static constexpr std::int32_t longest = 1 << 30;  // sequence with a window

  DocumentTable table{};
  Index first_query = 0, first_key = 0;
  /// Between two sequences, `table` has the keys of each query, and this the queries of each key.
  DocumentTable of_keys{};
  /// A query sees no key that lies this many positions before it, or more. 0 is no window.
  std::int32_t window = 0;

  ZEROPAR_HOST_DEVICE bool restricts() const { return table.spans != nullptr || window > 0; }

  ZEROPAR_HOST_DEVICE Span keys_of(Index sample, Index query) const {
    const Index at = first_query + query;
    Span keys = table ? table.at(sample, at) : Span{0, longest};
    const auto earliest = static_cast<std::int32_t>(at - window + 1);
    if (window > 0 && keys.begin < earliest) keys.begin = earliest;
    return keys.from(first_key);
  }
  ZEROPAR_HOST_DEVICE Span queries_of(Index sample, Index key) const {
    const Index at = first_key + key;
    Span queries = table ? (of_keys ? of_keys : table).at(sample, at) : Span{0, longest};
    const auto end = static_cast<std::int32_t>(at + window);
    if (window > 0 && queries.end > end) queries.end = end;
    return queries.from(first_query);
  }
};

}  // namespace zeropar::detail::kernels
