#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {

/// One rank's samples for a step: `HostTensor`s of `float` or `Token`, with one row per sample.
/// A loss function gets the same struct for each micro-batch, with its fields on the device.
///
/// Any struct of this form is a batch: one template parameter per field, in order, up to six.
template <class X, class Y>
struct Batch {
  X x;
  Y y;
};

template <class X, class Y>
Batch(X, Y) -> Batch<X, Y>;

template <class X, class Y, class Mask>
struct MaskedBatch {
  X x;
  Y y;
  Mask mask;
};

template <class X, class Y, class Mask>
MaskedBatch(X, Y, Mask) -> MaskedBatch<X, Y, Mask>;

/// Tokens and the tokens that follow them.
using TokenBatch = Batch<HostTensor<Token>, HostTensor<Token>>;

namespace detail {

/// A field with its type erased. Both element types are this wide.
inline constexpr Index field_element_bytes = 4;

struct HostField {
  const void* data;
  Shape shape;
};

struct DeviceField {
  Buffer data;
  Shape shape;
  const void* host;
  Index first_row;
};

template <class Any>
struct BatchTraits {
  static constexpr bool valid = false;
};

template <template <class...> class Struct, class... Elements>
struct BatchTraits<Struct<HostTensor<Elements>...>> {
  static constexpr std::size_t fields = sizeof...(Elements);
  static constexpr bool valid =
      fields >= 1 && fields <= 6 && (is_one_of<Elements, float, Token> && ...);

  static std::array<HostField, fields> erase(const Struct<HostTensor<Elements>...>& batch) {
    const auto list = [](const auto&... field) {
      return std::array{HostField{field.data(), field.shape()}...};
    };
    if constexpr (fields == 1) {
      const auto& [a] = batch;
      return list(a);
    } else if constexpr (fields == 2) {
      const auto& [a, b] = batch;
      return list(a, b);
    } else if constexpr (fields == 3) {
      const auto& [a, b, c] = batch;
      return list(a, b, c);
    } else if constexpr (fields == 4) {
      const auto& [a, b, c, d] = batch;
      return list(a, b, c, d);
    } else if constexpr (fields == 5) {
      const auto& [a, b, c, d, e] = batch;
      return list(a, b, c, d, e);
    } else {
      const auto& [a, b, c, d, e, f] = batch;
      return list(a, b, c, d, e, f);
    }
  }

  template <Real T, Backend B>
  static auto micro_batch(Context<B>& context, std::span<const DeviceField> on_device) {
    using Micro =
        Struct<std::conditional_t<std::is_same_v<Elements, Token>, Ids<B, T>, Input<B, T>>...>;
    const DeviceField* next = on_device.data();
    return Micro{typed<T, Elements>(context, *next++)...};  // braces evaluate in order
  }

 private:
  template <Real T, class Element, Backend B>
  static auto typed(Context<B>& context, const DeviceField& field) {
    if constexpr (std::is_same_v<Element, Token>) {
      return Ids<B, T>(context, field.shape, field.data, static_cast<const Token*>(field.host),
                       field.first_row);
    } else if constexpr (std::is_same_v<T, float>) {
      return Input<B, T>(context, field.shape, field.data, field.data);
    } else {
      const Index size = field.shape.elements();
      const Buffer rounded = context.template allocate<T>(size);
      context.run(kernels::Convert<float, T>{rounded.data<T>(), field.data.data<float>(), size});
      return Input<B, T>(context, field.shape, rounded, field.data);
    }
  }
};

/// A batch on the device, cut by rows into micro-batches. When the rows do not divide evenly the
/// last micro-batches are shorter, or empty.
template <Backend B>
class StagedBatch {
 public:
  explicit StagedBatch(Rank<B>& rank) : rank_(rank) {}

  /// Until `release`, staging another batch of the same shapes refills the same memory.
  void stage(std::span<const HostField> fields, int micro_batches) {
    for (std::size_t f = 0; f < fields.size(); ++f) {
      require(fields[f].shape.rank() > 0 && fields[f].shape[0] == fields[0].shape[0],
              "every field of a batch needs one row per sample, but field 0 is ", fields[0].shape,
              " and field ", f, " is ", fields[f].shape);
    }
    fields_per_micro_batch_ = fields.size();
    staged_.resize(fields.size() * to_size(micro_batches));
    DeviceField* next = staged_.data();
    for (int micro = 0; micro < micro_batches; ++micro) {
      const Range rows = share_of(fields[0].shape[0], micro_batches, micro);
      for (const HostField& field : fields) {
        const Index row_bytes = field.shape.after(0) * field_element_bytes;
        const void* host = static_cast<const std::byte*>(field.data) + (rows.begin * row_bytes);
        const Buffer data =
            next->data ? next->data
                       : rank_.memory().allocate(rows.size() * row_bytes, Use::activations);
        rank_.stream().upload(data.data(), host, rows.size() * row_bytes);
        *next++ = {data, field.shape.with(0, rows.size()), host, rows.begin};
      }
    }
  }

  std::span<const DeviceField> operator[](int micro) const {
    return std::span(staged_).subspan(to_size(micro) * fields_per_micro_batch_,
                                      fields_per_micro_batch_);
  }

  void release() { staged_.clear(); }

 private:
  Rank<B>& rank_;
  std::vector<DeviceField> staged_;
  std::size_t fields_per_micro_batch_ = 0;
};

}  // namespace detail
}  // namespace zeropar
