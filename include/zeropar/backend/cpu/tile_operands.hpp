#pragma once

// The two forms that the operands of a tile product can have: fp32 values, or pairs of bf16 values,
// which AVX-512 bf16 multiplies in one instruction. A pair takes the place of one float, so blocks
// of both forms are laid out, transposed and multiplied by the same code.

#include <type_traits>

#include "zeropar/backend/cpu/tiles.hpp"

namespace zeropar::detail::cpu {

/// Blocks of fp32 have just been computed, so only those of bf16 can be outside the cache.
template <class T>
ZEROPAR_INLINE inline void prefetch_ahead(Rows<T> block, Index row, Index rows, Index columns) {
  if (!std::is_same_v<T, float> && row + rows_ahead < rows)
    prefetch(block[row + rows_ahead], columns);
}

/// to[rows, columns / 2] pairs neighbours within each row. It is written in whole registers.
template <class From>
void pair_within_rows(Rows<float> to, Rows<From> from, Index rows, Index columns) {
  with_bf16_instructions([&]<class Set>(Set set) ZEROPAR_INLINE {
    constexpr Index step = 2 * Set::lanes;
    const Rows<float> out = to;
    const Rows<From> in = from;
    const Index end = rows, width = columns, whole = width / step * step;
    const auto store = [&](Index row, Index at, const Vec<Set>& first, const Vec<Set>& second)
                           ZEROPAR_INLINE {
                             Vec<Set> pairs;
                             Set::pair_neighbours(pairs.v, first.v, second.v);
                             AllLanes<Set>{at / 2}.store(out[row], pairs);
                           };
    for (Index row = 0; row < end; ++row) {
      prefetch_ahead(in, row, end, width);
      for (Index at = 0; at < whole; at += step) {
        const AllLanes<Set> lanes{at};
        store(row, at, lanes.load(in[row]), lanes.load(in[row] + Set::lanes));
      }
    }
    for (Index row = 0; whole < width && row < end; ++row) {
      Vec<Set> rest[2];
      for_lanes(set, {0, width - whole}, [&](auto lanes) ZEROPAR_INLINE {
        rest[lanes.at / Set::lanes] = lanes.load(in[row] + whole);
      });
      store(row, whole, rest[0], rest[1]);
    }
  });
}

/// to[rows / 2, columns] pairs each even row with the next, or the last one with zeros.
template <class From>
void pair_across_rows(Rows<float> to, Rows<From> from, Index rows, Index columns) {
  with_bf16_instructions([&]<class Set>(Set set) ZEROPAR_INLINE {
    const Rows<float> out = to;
    const Rows<From> in = from;
    const Index end = rows, width = columns;
    for (Index row = 0; row < end; row += 2) {
      prefetch_ahead(in, row, end, width);
      prefetch_ahead(in, row + 1, end, width);
      for_lanes(set, {0, width}, [&](auto lanes) ZEROPAR_INLINE {
        const Vec<Set> next = row + 1 < end ? lanes.load(in[row + 1]) : Vec<Set>();
        Vec<Set> pairs;
        Set::pair_lanes(pairs.v, lanes.load(in[row]).v, next.v);
        lanes.store(out[row / 2], pairs);
      });
    }
  });
}

/// The form that products of one dtype take on one instruction set.
class TileOperands {
 public:
  TileOperands(Isa isa, DType dtype)
      : isa_(isa), paired_(isa == Isa::avx512_bf16 && dtype == DType::bf16) {}

  bool paired() const { return paired_; }

  /// The floats that so many values take along the depth of a product.
  Index floats(Index depth) const { return paired_ ? ceil_div(depth, 2) : depth; }

  /// Copies from[rows, depth].
  template <class T>
  void copy_rows(Rows<float> to, Rows<const T> from, Index rows, Index depth) const {
    if constexpr (can_pair<T>) {
      if (paired_) return pair_within_rows(to, from, rows, depth);
    }
    copy_block(isa_, to, from, rows, depth);
  }

  /// Copies from[depth, columns].
  template <class T>
  void copy_columns(Rows<float> to, Rows<const T> from, Index depth, Index columns) const {
    if constexpr (can_pair<T>) {
      if (paired_) return pair_across_rows(to, from, depth, columns);
    }
    copy_block(isa_, to, from, depth, columns);
  }

  /// Copies from[rows, depth] to [depth, rows]. Pairs pass through `spare`, which is like `from`.
  template <class T>
  void transpose_rows(Rows<float> to, Rows<const T> from, Index rows, Index depth,
                      Rows<float> spare) const {
    if (!paired_) return transpose_block(isa_, to, from, rows, depth);
    copy_rows(spare, from, rows, depth);
    transpose_block(isa_, to, spare, rows, floats(depth));
  }

  /// block[rows, depth] as an operand: the block itself, or its pairs in `spare`.
  Rows<float> rows_of(Rows<float> block, Index rows, Index depth, float* spare) const {
    if (!paired_) return block;
    const Rows<float> pairs{spare, block.stride / 2};
    pair_within_rows(pairs, block, rows, depth);
    return pairs;
  }

  /// block[depth, columns] as an operand: the block itself, or its pairs in `spare`.
  Rows<float> columns_of(Rows<float> block, Index depth, Index columns, float* spare) const {
    if (!paired_) return block;
    const Rows<float> pairs{spare, block.stride};
    pair_across_rows(pairs, block, depth, columns);
    return pairs;
  }

  /// `product.depth` counts values.
  void multiply(TileProduct product) const {
    product.depth = floats(product.depth);
    paired_ ? multiply_pairs(product) : cpu::multiply(isa_, product);
  }

 private:
  template <class T>
  static constexpr bool can_pair = std::is_same_v<T, BFloat16>;

  Isa isa_;
  bool paired_;
};

}  // namespace zeropar::detail::cpu
