#pragma once

// Which attention goes to cuDNN, and in calls of what size. The answers depend on the request, the
// model of GPU and cuDNN's version alone, so ranks agree and a resumed run repeats its bits.

#include <algorithm>
#include <climits>
#include <compare>
#include <string>

#include "zeropar/backend/cuda/cudnn/interface.hpp"

namespace zeropar::detail::cudnn {

/// cuDNN's kernels take the positions in tiles of this many.
inline constexpr Index tile = 128;

/// What one comparison with the builtin kernels vouches for.
struct Kind {
  DType dtype;
  Index heads, kv_heads, head_size;
  bool causal, packed;
  bool whole_tiles;

  auto operator<=>(const Kind&) const = default;
};

/// One pass of attention, as the back end was asked for it.
struct Request {
  Pass pass;
  Kind kind;
  Index batch, sequence;
  bool dropout = false;
  bool across_pieces = false;  // the documents' queries and keys are different parts of a sequence
  bool aligned = true;
  bool between_sequences = false;
  bool windowed = false, capped = false;

  auto operator<=>(const Request&) const = default;
};

inline std::string to_string(const Request& r) {
  const Kind& k = r.kind;
  return concat(r.pass == Pass::forward ? "forward" : "backward", ", ", k.dtype, ", ", k.heads,
                " heads of size ", k.head_size,
                k.kv_heads != k.heads ? concat(" over ", k.kv_heads, " kv heads") : "",
                k.causal ? ", causal" : "", k.packed ? ", packed documents" : "",
                r.across_pieces ? " across ring pieces" : "", r.dropout ? ", dropout" : "",
                r.between_sequences ? ", between two sequences" : "",
                r.windowed ? ", windowed" : "", r.capped ? ", capped scores" : "");
}

struct Platform {
  int version;     // of cuDNN
  int capability;  // 90 is sm_90
  Index memory;    // of the GPU, in bytes

  int generation() const { return capability / 10; }
  /// The cap keeps an array of 16-bit scores below 2^31 elements.
  Index workspace_limit() const { return std::min(memory / 32, (Index{4} << 30) - 1); }
};

inline std::string needs_version(const char* subject, int version, const Platform& on) {
  if (on.version >= version) return "";
  return concat(subject, " needs cuDNN ", version_name(version), " or newer, but this is ",
                version_name(on.version));
}

inline std::string head_size_obstacle(Index size, const Platform& on) {
  const bool wide_heads = on.generation() == 9 || (on.generation() == 10 && on.version >= 92300);
  if ((size > 0 && size <= 128 && size % 8 == 0) || (wide_heads && size == 256)) return "";
  return concat("cuDNN takes no head size ", size, " on sm_", on.capability,
                ", only multiples of 8 up to 128", wide_heads ? ", and 256" : "");
}

/// Why cuDNN cannot serve the request, or nothing. Beside NVIDIA's support table, this follows the
/// exclusions of TransformerEngine and PyTorch.
inline std::string obstacle(const Request& r, const Platform& on) {
  const Kind& k = r.kind;
  if (k.dtype == DType::fp32) return "cuDNN's attention takes bf16 and fp16, but not fp32";
  if (r.dropout) return "cuDNN cannot draw zeropar's masks for attention dropout";
  if (r.between_sequences) return "zeropar gives cuDNN only the attention within one sequence";
  if (r.windowed || r.capped) return "zeropar gives cuDNN no window and no cap on the scores";
  if (std::string why = head_size_obstacle(k.head_size, on); !why.empty()) return why;
  if (std::string why = needs_version("attention", 91002, on); !why.empty()) return why;
  if (r.sequence < 2) return "cuDNN takes no sequence of one token";
  if (!r.aligned) return concat("cuDNN needs arrays that are aligned to ", alignment, " bytes");
  if (k.heads < 1 || k.heads > 65535) return "cuDNN takes from 1 to 65535 heads";
  if (r.across_pieces) {
    return "between two pieces of a ring a query may see no key of its document, which cuDNN does "
           "not handle; all-to-all context parallelism has no such pieces";
  }
  if (k.packed && on.generation() != 9 && on.generation() != 10) {
    return concat("cuDNN's packed documents need sm_90 to sm_10x, but this is sm_", on.capability);
  }
  if (r.pass == Pass::forward) return "";
  if (on.generation() > 10)
    return concat("cuDNN has no deterministic backward pass for sm_", on.capability);
  if (on.generation() == 10) return needs_version("a deterministic backward pass", 91801, on);
  // Older versions mask a partial tile with lengths that they copy from the host in each call.
  return k.whole_tiles || k.packed ? "" : needs_version("a partial tile in backward", 91501, on);
}

/// Why `AttentionKernels::automatic` passes over a request that cuDNN could serve, or nothing.
inline std::string reluctance(const Request& r) {
  if (r.kind.whole_tiles) return "";
  return concat("the sequence length is no multiple of ", tile,
                ", and cuDNN would compile kernels for each such length");
}

/// How many documents of a micro-batch cuDNN takes. An empty slot costs time, and on sm_90 memory.
inline Index document_slots(Index batch, Index sequence) {
  return std::max({Index{32}, 2 * batch, batch * sequence / tile});
}

/// An upper estimate. Before sm_100, the deterministic backward pass stores the gradient of every
/// score in 16 bits.
inline Index workspace_per_head_of_row(const Request& r, const Platform& on) {
  if (r.pass == Pass::forward) return 0;
  const Index positions = round_up(r.sequence, tile);
  return positions * (((12 * r.kind.head_size) + 16) + (on.generation() == 10 ? 0 : 2 * positions));
}

inline Index largest_divisor(Index of, Index at_most) {
  Index divisor = std::max<Index>(std::min(of, at_most), 1);
  while (of % divisor != 0) --divisor;
  return divisor;
}

/// The problem of each call. A dense request whose workspace would exceed the limit becomes equal
/// calls of fewer sequences, and then of fewer heads. Throws if no size suits.
inline Problem problem_for(const Request& r, const Platform& on) {
  const Kind& k = r.kind;
  Problem p{.pass = r.pass,
            .dtype = k.dtype,
            .batch = r.batch,
            .sequence = r.sequence,
            .heads = k.heads,
            .kv_heads = k.kv_heads,
            .head_size = k.head_size,
            .query_stride = k.heads * k.head_size,
            .key_stride = k.kv_heads * k.head_size,
            .causal = k.causal,
            .packed_tokens = 0};
  constexpr Index most_sequences = 65535;
  const Index addressable_rows = INT_MAX / (r.sequence * p.query_stride);
  if (k.packed) {
    p.batch = document_slots(r.batch, r.sequence);
    p.sequence = std::max(round_up(r.sequence, tile), 2 * tile);  // PyTorch avoids a single tile
    p.packed_tokens = round_up(r.batch * r.sequence, tile);
  }
  if (addressable_rows < (k.packed ? r.batch : 1) || (k.packed && p.batch > most_sequences))
    throw Failure("the arrays are too large for cuDNN's 32-bit indices");
  if (k.packed) return p;

  const Index per_head = std::max<Index>(workspace_per_head_of_row(r, on), 1);
  const Index heads_that_fit = on.workspace_limit() / per_head;
  const Index group = k.heads / k.kv_heads;
  if (heads_that_fit < group) {
    throw Failure(concat("cuDNN's deterministic backward pass needs more than ",
                         on.workspace_limit() >> 20, " MiB of workspace for sequences this long"));
  }
  p.batch = largest_divisor(r.batch,
                            std::min({heads_that_fit / k.heads, addressable_rows, most_sequences}));
  p.kv_heads = largest_divisor(k.kv_heads, heads_that_fit / group);
  p.heads = p.kv_heads * group;
  const bool divided = p.batch != r.batch || p.heads != k.heads;
  if (divided && p.batch * p.heads * p.sequence * bytes_of<float> % alignment != 0)
    throw Failure("cuDNN must take this batch in parts, which needs a length that 4 divides");
  return p;
}

}  // namespace zeropar::detail::cudnn
