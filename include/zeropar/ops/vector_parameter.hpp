#pragma once

#include <type_traits>

#include "zeropar/tensor/relayout.hpp"

namespace zeropar::detail {

/// A parameter with one value per feature, or one in all, as data of some placement needs it: split
/// if the data's features are, and else whole. A plan may have stored it the other way.
template <Backend B, Real T>
class VectorParameter {
 public:
  VectorParameter(Context<B>& context, Parameter parameter, Placement data)
      : context_(&context), parameter_(parameter), data_(data) {
    context.apply(parameter, data);
    const bool stored_split = parameter->split_dim.has_value();
    const bool needed_split =
        data == Shard<feature>::placement && (stored_split || parameter->shape.elements() > 1);
    moves_ = stored_split != needed_split && context.rank().size(Axis::tp) > 1;
  }

  Buffer value() const {
    Buffer stored = context_->template value<T>(parameter_);
    if (!moves_) return stored;
    return parameter_->split_dim ? relayout(dtype_of<T>).move(stored, split, whole)
                                 : relayout(dtype_of<T>).move(stored, whole, split);
  }

  /// Calls `write(target)` for the gradient of `value()`.
  template <class Write>
  void write_gradient(const Write& write) const {
    if (!moves_) return write(context_->gradient(parameter_));
    const Buffer part = context_->template allocate<float>(parameter_->shape.elements());
    write(GradientTarget<float>{part.data<float>(), false});
    const Relayout<B> back = relayout(DType::fp32);
    context_->add_gradient(parameter_, !parameter_->split_dim ? back.move(part, split, summed)
                                       : data_ == whole       ? back.move(part, whole, split)
                                                              : back.move(part, summed, split));
  }

 private:
  static constexpr Placement split = Shard<0>::placement;
  static constexpr Placement whole = Replicate::placement;
  static constexpr Placement summed = Partial::placement;

  Relayout<B> relayout(DType dtype) const {
    return {*context_, parameter_->shape, dtype, parameter_->name.c_str()};
  }

  Context<B>* context_;
  Parameter parameter_;
  Placement data_;
  bool moves_;
};

}  // namespace zeropar::detail
