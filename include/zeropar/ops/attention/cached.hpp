#pragma once

#include "zeropar/ops/attention/key_value_cache.hpp"
#include "zeropar/ops/attention/local.hpp"

namespace zeropar::detail {

/// Attention while tokens are generated. The first pass fills the cache, and is otherwise ordinary.
template <Backend B, Real T>
class CachedAttention {
 public:
  CachedAttention(Context<B>& context, const AttentionTask& task, KeyValueCache& cache)
      : context_(context), task_(task), cache_(cache), layer_(cache_.next_layer()) {
    require(task.shape.causal, "generation needs causal attention");
  }

  void remember(const Qkv& inputs) const {
    const Index position = task_.key_width() * bytes_of<T>;
    const Index row = task_.shape.sequence * position;
    for (std::size_t i = 0; i < layer_.size() && context_.computes(); ++i) {
      layer_[i] =
          context_.template allocate<std::byte>(task_.shape.batch * cache_.capacity() * position);
      context_.run(kernels::Copy{layer_[i].data(), inputs[i + 1].data(), row, task_.shape.batch,
                                 cache_.capacity() * position, row});
    }
  }

  Buffer attend_newest(const Qkv& inputs) const {
    if (!context_.computes()) return {};
    require(static_cast<bool>(layer_[0]), "generation must run the same layers for every token");
    const kernels::AttentionShape& s = task_.shape;
    const kernels::CacheShape shape{
        s.batch,
        s.heads,
        s.kv_heads,
        s.head_size,
        cache_.capacity(),
        task_.window > 0 ? std::min<Index>(task_.window, cache_.longest()) : cache_.longest(),
        task_.documents.table().spans};
    T* keys = layer_[0].data<T>();
    T* values = layer_[1].data<T>();
    context_.run(kernels::AppendToCache<T>{
        {}, keys, values, inputs[1].data<T>(), inputs[2].data<T>(), shape});
    Buffer out = context_.template allocate<T>(task_.queries());
    context_.run(kernels::AttendToCache<T>{out.data<T>(), inputs[0].data<T>(), keys, values, shape,
                                           s.scale, s.cap});
    return out;
  }

 private:
  Context<B>& context_;
  const AttentionTask& task_;
  KeyValueCache& cache_;
  std::array<Buffer, 2>& layer_;
};

/// Brings a cache to the passes of a model that computes in `T`, and in fp32 where it asks to.
template <Backend B, Real T>
class CacheHook final : public SequenceHook<B> {
 public:
  explicit CacheHook(KeyValueCache& cache) : cache_(cache) {}

  void begin_forward() override { cache_.begin_forward(); }
  Index capacity() const override { return cache_.capacity(); }

  std::optional<Buffer> newest_spans(Rank<B>& rank, std::optional<Token> end_of_document) override {
    if (!cache_.is_primed()) return std::nullopt;
    return cache_.spans(rank, end_of_document);
  }

  std::optional<Buffer> attend(Context<B>& context, const AttentionTask& task, const Qkv& inputs,
                               DType dtype) override {
    require(dtype == dtype_of<T> || dtype == DType::fp32, "generation in ", dtype_of<T>,
            " cannot attend in ", dtype);
    return dtype == DType::fp32 ? attend_in<float>(context, task, inputs)
                                : attend_in<T>(context, task, inputs);
  }

 private:
  template <Real Element>
  std::optional<Buffer> attend_in(Context<B>& context, const AttentionTask& task,
                                  const Qkv& inputs) const {
    const CachedAttention<B, Element> cached(context, task, cache_);
    if (cache_.is_primed()) return cached.attend_newest(inputs);
    cached.remember(inputs);
    return std::nullopt;
  }

  KeyValueCache& cache_;
};

}  // namespace zeropar::detail
