#pragma once

#ifdef ZEROPAR_WITH_ONEDNN

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <vector>

#include "zeropar/backend/cpu/workers.hpp"

namespace zeropar::detail::cpu {

/// One stream's oneDNN matrix products. It uses the C interface, which compiles faster than the
/// C++ one and needs no container per call.
class OneDnn {
 public:
  struct Problem {
    DType in, out;
    Index m, n, k;
    bool transpose_a, transpose_b, accumulate;

    bool operator==(const Problem&) const = default;
  };

  explicit OneDnn(int threads) : threads_(threads) {
    engine_ = make(dnnl_engine_destroy, dnnl_engine_create, dnnl_cpu, std::size_t{0});
    stream_ = make(dnnl_stream_destroy, dnnl_stream_create, engine_.get(),
                   unsigned{dnnl_stream_default_flags});
  }

  /// False, with nothing done, if oneDNN has no optimised kernel for this problem here.
  bool multiply(const Problem& problem, const void* a, const void* b, void* c) {
    const ThreadCount scope(threads_);
    const Product& product = find(problem);
    if (!product.primitive) return false;
    const std::array<const void*, 4> data{a, b, c, scratch_.reserve<char>(product.scratch_bytes)};
    std::array<dnnl_exec_arg_t, 4> arguments{};
    for (std::size_t i = 0; i < data.size(); ++i) {
      check(dnnl_memory_set_data_handle(product.operands[i].get(), const_cast<void*>(data[i])));
      arguments[i] = {roles[i], product.operands[i].get()};
    }
    check(dnnl_primitive_execute(product.primitive.get(), stream_.get(),
                                 product.scratch_bytes > 0 ? 4 : 3, arguments.data()));
    check(dnnl_stream_wait(stream_.get()));
    return true;
  }

 private:
  static constexpr std::size_t max_cached = 256;
  static constexpr std::array<int, 4> roles{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                            DNNL_ARG_SCRATCHPAD};

  template <class T>
  using Handle = std::shared_ptr<T>;

  struct Product {
    Problem problem;
    Handle<dnnl_primitive> primitive{};
    std::array<Handle<dnnl_memory>, 4> operands{};
    Index scratch_bytes = 0;
  };

  /// oneDNN takes its thread count from the calling thread's OpenMP setting.
  class ThreadCount {
   public:
    explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
    ThreadCount(const ThreadCount&) = delete;
    ThreadCount& operator=(const ThreadCount&) = delete;
    ~ThreadCount() { omp_set_num_threads(previous_); }

   private:
    int previous_ = omp_get_max_threads();
  };

  static void check(dnnl_status_t status) {
    require(status == dnnl_success, "matrix product: oneDNN failed with status ",
            static_cast<int>(status));
  }

  template <class T, class Create, class... Arguments>
  static Handle<T> make(dnnl_status_t (*destroy)(T*), Create create, Arguments... arguments) {
    T* object = nullptr;
    check(create(&object, arguments...));
    return {object, destroy};
  }

  static auto matrix(DType dtype, Index rows, Index columns, bool transposed) {
    const dnnl_dims_t extents{rows, columns};
    const dnnl_data_type_t type = by_dtype(dtype, dnnl_f32, dnnl_bf16, dnnl_f16);
    const dnnl_format_tag_t order = transposed ? dnnl_ba : dnnl_ab;
#if DNNL_VERSION_MAJOR >= 3
    return make(dnnl_memory_desc_destroy, dnnl_memory_desc_create_with_tag, 2, extents, type,
                order);
#else
    auto description = std::make_shared<dnnl_memory_desc_t>();
    check(dnnl_memory_desc_init_by_tag(description.get(), 2, extents, type, order));
    return description;
#endif
  }

  /// Null if oneDNN cannot do it at all.
  Handle<dnnl_primitive_desc> describe(const Problem& p) const {
    const auto attributes = make(dnnl_primitive_attr_destroy, dnnl_primitive_attr_create);
    check(dnnl_primitive_attr_set_scratchpad_mode(attributes.get(), dnnl_scratchpad_mode_user));
    const auto after = make(dnnl_post_ops_destroy, dnnl_post_ops_create);
    const auto a = matrix(p.in, p.m, p.k, p.transpose_a);
    const auto b = matrix(p.in, p.k, p.n, p.transpose_b);
    const auto c = matrix(p.out, p.m, p.n, false);
    dnnl_primitive_desc_t description = nullptr;
#if DNNL_VERSION_MAJOR >= 3
    if (p.accumulate) check(dnnl_post_ops_append_sum(after.get(), 1.0F, 0, dnnl_data_type_undef));
    check(dnnl_primitive_attr_set_post_ops(attributes.get(), after.get()));
    const dnnl_status_t status = dnnl_matmul_primitive_desc_create(
        &description, engine_.get(), a.get(), b.get(), nullptr, c.get(), attributes.get());
#else
    if (p.accumulate) check(dnnl_post_ops_append_sum(after.get(), 1.0F));
    check(dnnl_primitive_attr_set_post_ops(attributes.get(), after.get()));
    dnnl_matmul_desc_t operation;
    check(dnnl_matmul_desc_init(&operation, a.get(), b.get(), nullptr, c.get()));
    const dnnl_status_t status = dnnl_primitive_desc_create(
        &description, &operation, attributes.get(), engine_.get(), nullptr);
#endif
    if (status == dnnl_unimplemented) return nullptr;
    check(status);
    return {description, dnnl_primitive_desc_destroy};
  }

  Product create(const Problem& problem) const {
    Product product{problem};
    const Handle<dnnl_primitive_desc> description = describe(problem);
    if (!description) return product;
    const char* name = nullptr;
    check(dnnl_primitive_desc_query(description.get(), dnnl_query_impl_info_str, 0,
                                    static_cast<void*>(&name)));
    if (std::string_view(name).starts_with("ref")) return product;  // a plain triple loop
    product.primitive = make(dnnl_primitive_destroy, dnnl_primitive_create, description.get());
    for (std::size_t i = 0; i < roles.size(); ++i) {
      const auto* layout =
          dnnl_primitive_desc_query_md(description.get(), dnnl_query_exec_arg_md, roles[i]);
      product.operands[i] = make(dnnl_memory_destroy, dnnl_memory_create, layout, engine_.get(),
                                 static_cast<void*>(nullptr));
      if (roles[i] != DNNL_ARG_SCRATCHPAD) continue;
      product.scratch_bytes = static_cast<Index>(dnnl_memory_desc_get_size(layout));
    }
    return product;
  }

  const Product& find(const Problem& problem) {
    const auto found = std::find_if(products_.begin(), products_.end(),
                                    [&](const Product& p) { return p.problem == problem; });
    if (found != products_.end()) return *found;
    if (products_.size() == max_cached) products_.erase(products_.begin());
    return products_.emplace_back(create(problem));
  }

  int threads_;
  Handle<dnnl_engine> engine_;
  Handle<dnnl_stream> stream_;
  std::vector<Product> products_;
  Scratch scratch_;
};

}  // namespace zeropar::detail::cpu

#endif
