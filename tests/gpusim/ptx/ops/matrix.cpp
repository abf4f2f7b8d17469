// Tensor-core instructions. All rest on one fragment: of an 8x8 tile of 16-bit values, lane l holds
// row l / 4, columns 2 * (l % 4) and the next, the first in the low half of its register.
#include <cstring>

#include "core/violation.hpp"
#include "ptx/ops/formats.hpp"
#include "ptx/transfer.hpp"

namespace gpusim::ptx {
namespace {

using Tile = std::array<std::array<std::uint16_t, 8>, 8>;

void require_whole_warp(LaneMask lanes) {
  if (lanes != all_lanes) reject("a matrix instruction needs all 32 lanes, and got ", hex(lanes));
}

Tile gather(const Bits* fragment) {
  Tile tile;
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    std::memcpy(&tile[lane / 4][lane % 4 * 2], &fragment[lane], 4);
  }
  return tile;
}

void scatter(const Tile& tile, bool transposed, Bits* fragment) {
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    const std::size_t row = lane / 4;
    const std::size_t column = lane % 4 * 2;
    fragment[lane] = transposed ? tile[column][row] | Bits{tile[column + 1][row]} << 16
                                : tile[row][column] | Bits{tile[row][column + 1]} << 16;
  }
}

/// Lanes 8i to 8i + 7 give the addresses of the rows of tile i.
void load_matrix(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  require_whole_warp(lanes);
  const LaneMask addressing = all_lanes >> (warp_size - 8 * instruction.outputs);
  const LanePointers rows = transfer(warp, addresses_of(warp, instruction, 0, instruction.space),
                                     16, addressing, Intent::Read);
  for (int i = 0; i < instruction.outputs; ++i) {
    Tile tile;
    for (int row = 0; row < 8; ++row) {
      warp.current_lane = 8 * i + row;
      if (rows[warp.current_lane] == nullptr) reject("ldmatrix of uninitialised shared memory");
      std::memcpy(tile[row].data(), rows[warp.current_lane], 16);
    }
    scatter(tile, instruction.variant != 0, warp.row(instruction.out[i]));
  }
}

void transpose_matrix(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  require_whole_warp(lanes);
  scatter(gather(warp.row(instruction.in[0])), true, warp.row(instruction.out[0]));
}

/// Widens a fragment into a row-major tile.
template <float (*Widen)(std::uint16_t)>
void widen_tile(const Bits* fragment, float* tile) {
#pragma omp simd
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    tile[2 * lane] = Widen(static_cast<std::uint16_t>(fragment[lane]));
    tile[2 * lane + 1] = Widen(static_cast<std::uint16_t>(fragment[lane] >> 16));
  }
}

/// D[16,8] = A[16,K] B[K,8] + C in f32. A's tiles go down, then across; B's tiles are transposed.
/// C and D are two tiles, each in two registers with one element apiece.
template <float (*Widen)(std::uint16_t), int K>
void multiply_accumulate(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  require_whole_warp(lanes);
  constexpr int a_tiles = K / 4;
  constexpr int b_tiles = K / 8;
  float tiles[a_tiles + b_tiles][64];
  for (int t = 0; t < a_tiles + b_tiles; ++t)
    widen_tile<Widen>(warp.row(instruction.in[t]), tiles[t]);
  float b[K][8];
  for (int k = 0; k < K; ++k) {
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column)
      b[k][column] = tiles[a_tiles + k / 8][column * 8 + k % 8];
  }
  float products[2][64];
  for (int row = 0; row < 16; ++row) {
#pragma omp simd
    for (int column = 0; column < 8; ++column) {
      float sum = 0;
#pragma GCC unroll 16
      for (int k = 0; k < K; ++k)
        sum += tiles[k / 8 * 2 + row / 8][row % 8 * 8 + k % 8] * b[k][column];
      products[row / 8][row % 8 * 8 + column] = sum;
    }
  }
  // All of C is read before any of D is written, because they may share registers in any order.
  for (int i = 0; i < 4; ++i) {
    const Bits* c = warp.row(instruction.in[a_tiles + b_tiles + i]);
    for (int lane = 0; lane < warp_size; ++lane)
      products[i / 2][2 * lane + i % 2] += F32::get(c[lane]);
  }
  for (int i = 0; i < 4; ++i) {
    Bits* d = warp.row(instruction.out[i]);
    for (int lane = 0; lane < warp_size; ++lane)
      d[lane] = F32::put(products[i / 2][2 * lane + i % 2]);
  }
}

template <int K>
Handler select_mma(Opcode& opcode, const Instruction& instruction) {
  constexpr Type f32{Type::Kind::Float, 32};
  const Type input = opcode.type(1);
  if (!opcode.take("row") || !opcode.take("col") || opcode.type(0) != f32 ||
      opcode.type(3) != f32 || opcode.type(2) != input || !input.is_float() || input.bits != 16 ||
      instruction.outputs != 4 || instruction.inputs != K / 4 + K / 8 + 4) {
    return nullptr;
  }
  return input.kind == Type::Kind::BrainFloat ? multiply_accumulate<from_bf16, K>
                                              : multiply_accumulate<from_f16, K>;
}

}  // namespace

Handler select_matrix(Opcode& opcode, Instruction& instruction) {
  if (!opcode.take("sync") || !opcode.take("aligned")) return nullptr;
  instruction.flow = Flow::WarpCollective;
  instruction.on_undefined = OnUndefined::Reject;
  if (opcode.is("mma") && opcode.take("m16n8k16")) return select_mma<16>(opcode, instruction);
  if (opcode.is("mma") && opcode.take("m16n8k8")) return select_mma<8>(opcode, instruction);
  if (!opcode.take("m8n8") || opcode.type().bits != 16) return nullptr;
  instruction.variant = opcode.take("trans") ? 1 : 0;
  if (opcode.is("movmatrix") && instruction.variant != 0) return transpose_matrix;
  if (!opcode.is("ldmatrix")) return nullptr;
  if (opcode.take_one_of({"shared", "shared::cta"}) >= 0) instruction.space = Space::Shared;
  const int count = opcode.take_one_of({"x1", "x2", "x4"});
  return count >= 0 && instruction.outputs == 1 << count ? load_matrix : nullptr;
}

}  // namespace gpusim::ptx
