#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {

/// One rank's samples for a step. The fields are `HostTensor`s of `float` or `Token`, with one row
/// per sample. The loss function gets the same struct for each micro-batch, with its fields on the
/// device.
///
/// Your own struct template is also a batch if it has one template parameter per field, in the same
/// order, and at most six fields.
template <class X, class Y>
struct Batch {
  X x;
  Y y;
};

template <class X, class Y>
Batch(X, Y) -> Batch<X, Y>;

/// A batch with a third field, such as the per-token float weights that `cross_entropy` takes.
template <class X, class Y, class Mask>
struct MaskedBatch {
  X x;
  Y y;
  Mask mask;
};

template <class X, class Y, class Mask>
MaskedBatch(X, Y, Mask) -> MaskedBatch<X, Y, Mask>;

/// A language-modelling batch: `x` holds the input tokens, and `y` the target for each of them.
using TokenBatch = Batch<HostTensor<Token>, HostTensor<Token>>;

namespace detail {

/// The size of one element of a batch field. `float` and `Token` are equally wide.
inline constexpr Index field_element_bytes = 4;

struct HostField {
  const void* data;
  Shape shape;
  bool floating;
};

struct DeviceField {
  Buffer data;     // this cp rank's positions
  Buffer rounded;  // the same in the compute dtype
  Buffer whole;    // all positions, for ids
  Shape shape;     // of the whole micro-batch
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
  static constexpr bool has_known_elements = (is_one_of<Elements, float, Token> && ...);
  static constexpr bool valid = fields >= 1 && fields <= 6 && has_known_elements;

  /// Returns `use(fields...)`.
  template <class Use>
  static auto apply(const Struct<HostTensor<Elements>...>& batch, const Use& use) {
    if constexpr (fields == 1) {
      const auto& [a] = batch;
      return use(a);
    } else if constexpr (fields == 2) {
      const auto& [a, b] = batch;
      return use(a, b);
    } else if constexpr (fields == 3) {
      const auto& [a, b, c] = batch;
      return use(a, b, c);
    } else if constexpr (fields == 4) {
      const auto& [a, b, c, d] = batch;
      return use(a, b, c, d);
    } else if constexpr (fields == 5) {
      const auto& [a, b, c, d, e] = batch;
      return use(a, b, c, d, e);
    } else {
      const auto& [a, b, c, d, e, f] = batch;
      return use(a, b, c, d, e, f);
    }
  }

  static std::array<HostField, fields> erase(const Struct<HostTensor<Elements>...>& batch) {
    return apply(batch, [](const auto&... field) {
      return std::array{HostField{field.data(), field.shape(), std::is_same_v<Elements, float>}...};
    });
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
                       field.first_row, field.whole);
    } else {
      return Input<B, T>(context, field.shape, field.rounded, field.data);
    }
  }
};

template <class TheBatch>
constexpr void check_batch() {
  constexpr bool other_elements = requires { requires !BatchTraits<TheBatch>::has_known_elements; };
  static_assert(!other_elements,
                "zeropar: a field of this batch has another element type; use HostTensor<float>, "
                "or HostTensor<Token> (32 bits) for ids and labels");
  static_assert(other_elements || BatchTraits<TheBatch>::valid,
                "zeropar: this is not a batch; use zeropar::Batch{x, y}, or a struct template "
                "with one parameter for each of up to six HostTensors");
}

/// Returns the number of rows. Throws if the fields differ in it.
inline Index count_rows(std::span<const HostField> fields) {
  const Shape& first = fields[0].shape;
  for (std::size_t f = 0; f < fields.size(); ++f) {
    const Shape& shape = fields[f].shape;
    require(shape.dims() > 0 && shape[0] == first[0],
            "every field of a batch needs one row per sample, but field 0 is ", first,
            " and field ", f, " is ", shape);
  }
  return first[0];
}

template <class TheBatch>
TheBatch rows_of(const TheBatch& batch, Range rows) {
  return BatchTraits<TheBatch>::apply(
      batch, [&](const auto&... field) { return TheBatch{field.rows(rows)...}; });
}

}  // namespace detail

/// Returns this data-parallel rank's rows of a global batch. Use it when every rank holds the whole
/// batch. Throws if the fields have different numbers of rows.
template <class TheBatch, Backend B>
TheBatch own_rows(const Rank<B>& rank, const TheBatch& global) {
  detail::check_batch<TheBatch>();
  const Index rows = detail::count_rows(detail::BatchTraits<TheBatch>::erase(global));
  return detail::rows_of(global, rank.share(Axis::dp, rows));
}

}  // namespace zeropar
