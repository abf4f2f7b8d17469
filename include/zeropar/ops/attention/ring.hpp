#pragma once

#include <type_traits>
#include <utility>

#include "zeropar/ops/attention/local.hpp"

namespace zeropar::detail {

/// Context parallelism by a ring. A rank holds two pieces of each sequence; keys and values visit
/// every rank in turn, the next ones travelling while these are used. Each pair of a query piece
/// and a key piece is a plain square attention, and the pairs' results are merged in fp32.
///
/// Inside, tensors are stored piece by piece: [2, batch, piece, width], with k before v.
template <Backend B, Real T>
class RingAttention {
 public:
  RingAttention(Context<B>& context, const AttentionTask& task)
      : context_(context), pair_(task), ranks_(context.sequence().mesh.cp) {
    pair_.shape.sequence /= 2;
  }

  Attended forward(const Qkv& inputs) const {
    const Buffer q = pack(inputs[0], pair_.query_width());
    Buffer kv = pack_keys(inputs);
    const Buffer out = floats(2 * pair_.queries());
    Buffer log_sum_exp = floats(2 * weights());
    std::array<bool, 2> begun{};
    for (int hop = 0; hop < ranks_; ++hop) {
      Buffer next = hop + 1 < ranks_ ? pass_on<T>(kv, "keys and values") : Buffer();
      launch();
      for_each_pair(hop, [&](const LocalAttention<B, T>& attention, int mine, int theirs) {
        merge(piece<float>(out, mine, pair_.queries()), piece<float>(log_sum_exp, mine, weights()),
              attention.forward(inputs_of(q, mine, kv, theirs)),
              !std::exchange(begun[to_size(mine)], true));
      });
      context_.lane().join();
      kv = std::move(next);
    }
    return {inputs, unpack(out, pair_.query_width()), log_sum_exp};
  }

  /// The gradients of the keys and values follow them round the ring, one hop behind.
  Qkv backward(const Attended& y, const Buffer& dy) const {
    const Buffer q = pack(y.inputs[0], pair_.query_width());
    const Buffer out = pack(y.out, pair_.query_width());
    const Buffer dout = pack(dy, pair_.query_width());
    Buffer kv = pack_keys(y.inputs);
    const Buffer dq = zeros(2 * pair_.queries());
    Buffer dkv;
    for (int hop = 0; hop < ranks_; ++hop) {
      Buffer next = hop + 1 < ranks_ ? pass_on<T>(kv, "keys and values") : Buffer();
      const Buffer so_far = hop > 0 ? pass_on<float>(dkv, "their gradients") : Buffer();
      launch();
      Buffer sum = zeros(4 * pair_.keys());
      for_each_pair(hop, [&](const LocalAttention<B, T>& attention, int mine, int theirs) {
        const Qkv d = attention.backward(
            {inputs_of(q, mine, kv, theirs), piece<T>(out, mine, pair_.queries()),
             piece<float>(y.log_sum_exp, mine, weights())},
            piece<T>(dout, mine, pair_.queries()));
        accumulate(dq, mine, d[0], pair_.queries());
        accumulate(sum, theirs, d[1], pair_.keys());
        accumulate(sum, 2 + theirs, d[2], pair_.keys());
      });
      context_.lane().join();
      if (so_far) {
        context_.run(kernels::Add<float>{sum.data<float>(), sum.data<float>(), so_far.data<float>(),
                                         4 * pair_.keys()});
      }
      kv = std::move(next);
      dkv = std::move(sum);
    }
    const Buffer home = pass_on<float>(dkv, "their gradients");
    launch();
    Buffer dq_rounded = unpack(dq, pair_.query_width());
    context_.lane().join();
    return {std::move(dq_rounded), unpack(home, pair_.key_width()),
            unpack(piece<float>(home, 2, pair_.keys()), pair_.key_width())};
  }

 private:
  Index weights() const { return pair_.rows() * pair_.shape.heads; }
  Buffer floats(Index count) const { return context_.template allocate<float>(count); }

  Buffer zeros(Index count) const {
    Buffer buffer = floats(count);
    context_.run(kernels::Clear{buffer.data(), count * bytes_of<float>});
    return buffer;
  }

  template <class Element>
  static Buffer piece(const Buffer& pieces, int index, Index size) {
    return pieces.at(index * size * bytes_of<Element>);
  }

  Qkv inputs_of(const Buffer& q, int mine, const Buffer& kv, int theirs) const {
    return {piece<T>(q, mine, pair_.queries()), piece<T>(kv, theirs, pair_.keys()),
            piece<T>(kv, 2 + theirs, pair_.keys())};
  }

  /// Calls `visit(attention, query piece, key piece)` for the pairs that the masks leave.
  template <class Visit>
  void for_each_pair(int hop, const Visit& visit) const {
    const SequenceSplit& split = context_.sequence();
    const Index length = pair_.shape.sequence;
    const PositionMap queries = split.positions(2 * length * ranks_);
    const PositionMap keys =
        split.positions_of((split.index + ranks_ - hop) % ranks_, 2 * length * ranks_);
    for (int mine = 0; mine < 2; ++mine) {
      for (int theirs = 0; theirs < 2; ++theirs) {
        AttentionTask task = pair_;
        const Index query = task.dropout.first_query = queries.global(mine * length);
        const Index key = task.dropout.first_key = keys.global(theirs * length);
        if (pair_.shape.causal && key > query) continue;
        if (pair_.window > 0 && query - (key + length - 1) >= pair_.window) continue;
        task.shape.causal = pair_.shape.causal && key == query;
        visit(LocalAttention<B, T>{context_, task}, mine, theirs);
      }
    }
  }

  void merge(const Buffer& out, const Buffer& log_sum_exp, const Attended& part, bool first) const {
    Buffer merged = part.log_sum_exp;
    if (first) {
      context_.run(
          kernels::Convert<T, float>{out.data<float>(), part.out.data<T>(), pair_.queries()});
    } else {
      merged = floats(weights());
      const kernels::AttentionShape& shape = pair_.shape;
      context_.run(kernels::MergeAttention<T>{out.data<float>(), merged.data<float>(),
                                              log_sum_exp.data<float>(), part.out.data<T>(),
                                              part.log_sum_exp.data<float>(), shape.batch,
                                              shape.sequence, shape.heads, shape.head_size});
    }
    context_.run(kernels::Copy{log_sum_exp.data(), merged.data(), weights() * bytes_of<float>});
  }

  void accumulate(const Buffer& pieces, int index, const Buffer& part, Index size) const {
    context_.run(
        kernels::Accumulate<T>{pieces.data<float>() + (index * size), part.data<T>(), size});
  }

  /// Sends keys and values, or their gradients, to the next rank. Returns the previous rank's.
  template <class Element>
  Buffer pass_on(const Buffer& mine, const char* subject) const {
    const Index count = 4 * pair_.keys();
    const int me = context_.sequence().index;
    Buffer theirs = context_.template allocate<Element>(count);
    context_.lane().add({Collective::Kind::send, nullptr, mine.data(), count, dtype_of<Element>,
                         subject, (me + 1) % ranks_});
    context_.lane().add({Collective::Kind::receive, theirs.data(), nullptr, count,
                         dtype_of<Element>, subject, (me + ranks_ - 1) % ranks_});
    return theirs;
  }

  void launch() const { context_.lane().launch(context_.rank().groups().along(Axis::cp)); }

  /// Between [batch, 2, piece, width] and [2, batch, piece, width].
  void transpose(const Buffer& to, const Buffer& from, Index width, bool packing) const {
    const Index run = pair_.shape.sequence * width * bytes_of<T>;
    const Index batch = pair_.shape.batch;
    for (Index p = 0; p < 2; ++p) {
      context_.run(packing ? kernels::Copy{to.data() + (p * batch * run), from.data() + (p * run),
                                           run, batch, run, 2 * run}
                           : kernels::Copy{to.data() + (p * run), from.data() + (p * batch * run),
                                           run, batch, 2 * run, run});
    }
  }

  Buffer reordered(const Buffer& x, Index width, bool packing) const {
    if (pair_.shape.batch == 1) return x;
    Buffer y = context_.template allocate<T>(2 * pair_.rows() * width);
    transpose(y, x, width, packing);
    return y;
  }

  Buffer pack(const Buffer& x, Index width) const { return reordered(x, width, true); }

  Buffer pack_keys(const Qkv& inputs) const {
    Buffer kv = context_.template allocate<T>(4 * pair_.keys());
    transpose(kv, inputs[1], pair_.key_width(), true);
    transpose(piece<T>(kv, 2, pair_.keys()), inputs[2], pair_.key_width(), true);
    return kv;
  }

  /// Rounds fp32 pieces, and puts them back in order.
  Buffer unpack(const Buffer& wide, Index width) const {
    if constexpr (std::is_same_v<T, float>) {
      return reordered(wide, width, false);
    } else {
      const Index count = 2 * pair_.rows() * width;
      const Buffer rounded = context_.template allocate<T>(count);
      context_.run(kernels::Convert<float, T>{rounded.data<T>(), wide.data<float>(), count});
      return reordered(rounded, width, false);
    }
  }

  Context<B>& context_;
  AttentionTask pair_;
  int ranks_;
};

}  // namespace zeropar::detail
