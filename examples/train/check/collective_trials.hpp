#pragma once

// Each collective on small whole numbers, whose sums are exact in every dtype and order.

#include <array>
#include <string>
#include <vector>

#include "bench.hpp"
#include "zeropar/comm/rank.hpp"

namespace train::check {

using Kind = zp::Collective::Kind;

/// `send` stands for a ring of sends and receives.
inline constexpr std::array collective_kinds{Kind::all_reduce, Kind::reduce_scatter,
                                             Kind::all_gather, Kind::all_to_all, Kind::send};

/// One collective of `count` elements, as `group.index` must see it.
struct Exchange {
  static constexpr Index count = 1000;

  Kind kind;
  const zp::Group& group;

  Index sent() const {
    return kind == Kind::reduce_scatter || kind == Kind::all_to_all ? count * group.size() : count;
  }
  Index received() const {
    return kind == Kind::all_gather || kind == Kind::all_to_all ? count * group.size() : count;
  }
  int next() const { return (group.index + 1) % group.size(); }
  int previous() const { return (group.index + group.size() - 1) % group.size(); }

  /// Element `i` of a member's input. At most 16 members have more than 0 there, and none has more
  /// than 15, so that even bf16 holds every partial sum.
  float input(int member, Index i) const {
    const Index turns = zp::detail::ceil_div(group.size(), 16);
    if ((i + member) % turns != 0) return 0.0F;
    const auto place = static_cast<std::uint64_t>(i);
    return static_cast<float>(zp::detail::philox(2, zp::detail::to_size(member), place).x % 16);
  }

  float expected(Index i) const {
    const auto block = static_cast<int>(i / count);
    const Index own_block = group.index * count;
    if (kind == Kind::send) return input(previous(), i);
    if (kind == Kind::all_gather) return input(block, i % count);
    if (kind == Kind::all_to_all) return input(block, own_block + (i % count));
    float sum = 0.0F;
    for (int member = 0; member < group.size(); ++member)
      sum += input(member, kind == Kind::reduce_scatter ? own_block + i : i);
    return sum;
  }
};

/// What is wrong with this rank's result, or nothing. Collective over the group.
template <zp::Real T, zp::Backend B>
std::string try_collective(zp::Rank<B>& rank, const Exchange& e) {
  std::vector<T> mine;
  mine.reserve(zp::detail::to_size(e.sent()));
  for (Index i = 0; i < e.sent(); ++i) mine.push_back(zp::from_float<T>(e.input(e.group.index, i)));
  Bench bench(rank.stream(), rank.memory());
  const T* from = bench.copy_of(mine);
  T* to = bench.template output<T>("", e.received());
  constexpr zp::DType dtype = zp::dtype_of<T>;
  constexpr const char* subject = "the check's numbers";
  if (e.kind == Kind::send) {
    const std::array<zp::Collective, 2> ring{
        {{Kind::send, nullptr, from, Exchange::count, dtype, subject, e.next()},
         {Kind::receive, to, nullptr, Exchange::count, dtype, subject, e.previous()}}};
    rank.communicate(e.group, ring, rank.stream());
  } else {
    rank.communicate(e.group, {e.kind, to, from, Exchange::count, dtype, subject});
  }
  const std::vector<float> result = bench.read().front().values;
  for (Index i = 0; i < e.received(); ++i) {
    const float actual = result[zp::detail::to_size(i)];
    if (actual != e.expected(i))
      return zp::detail::concat("in ", dtype, ", element ", i, " is ", actual, ", not ",
                                e.expected(i));
  }
  return {};
}

}  // namespace train::check
