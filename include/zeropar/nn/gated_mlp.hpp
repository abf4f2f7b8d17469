#pragma once

#include <deque>
#include <type_traits>

#include "zeropar/nn/projections.hpp"
#include "zeropar/ops/experts/exchange.hpp"
#include "zeropar/ops/experts/grouped.hpp"
#include "zeropar/ops/map_matrices.hpp"

namespace zeropar {

/// The options of `GatedMlp`.
struct GatedMlpOptions {
  Activation activation = Activation::silu;
  LinearOptions linear{};
  /// If true, LoRA treats the gate and up projections as one layer named `gate_up_proj`.
  bool fused = false;
};

/// The gated MLP of Llama and similar models: down(activation(gate(x)) * up(x)). A plan names its
/// members `mlp.{gate,up,down}_proj`.
///
/// As the expert of `Experts`, it runs in grouped matrix products if it is replicated or split as
/// in Megatron-LM. It cannot have a bias in that case.
template <class ThePlan = Plan<>>
class GatedMlp {
  using GateLayer = Planned<ThePlan, "mlp.gate_proj", Linear>;
  using UpLayer = Planned<ThePlan, "mlp.up_proj", Linear>;
  using DownLayer = Planned<ThePlan, "mlp.down_proj", Linear>;

 public:
  static constexpr bool is_split =
      detail::all_are<Parallel<ColWise, Linear>, GateLayer, UpLayer> &&
      (detail::all_are<Parallel<RowWise, Linear>, DownLayer> ||
       detail::all_are<Parallel<RowWise, Linear, ScatterSequence>, DownLayer>);
  static constexpr bool runs_grouped =
      is_split || detail::all_are<Linear, GateLayer, UpLayer, DownLayer>;

  GateLayer gate;
  UpLayer up;
  DownLayer down;

  GatedMlp(const Scope& s, Index hidden, Index intermediate, const GatedMlpOptions& options = {})
      : gate(part(s, "gate_proj", options), hidden, intermediate, options.linear),
        up(part(s, "up_proj", options), hidden, intermediate, options.linear),
        down(s / "down_proj", intermediate, hidden, options.linear),
        activation_(options.activation) {
    detail::store_together({&gate, &up});
  }

  auto operator()(const auto& x) const {
    return down(detail::project_and_gate(x, gate, up, activation_));
  }

  /// `Experts` calls this to run all experts of this rank, each on its own rows of `x`.
  template <Real T, Backend B>
  static detail::LocalMatrix run_grouped(Context<B>& context, const std::deque<GatedMlp>& experts,
                                         const detail::LocalMatrix& x,
                                         const detail::ExpertExchange<B>& exchange) {
    const detail::GroupedLinear<B, T> gates(context), ups(context), downs(context);
    for (Index e = exchange.own_experts().begin; e < exchange.own_experts().end; ++e) {
      const GatedMlp& own = experts[detail::to_size(e)];
      detail::require(!own.up.bias(), "Experts: a GatedMlp can have no bias as an expert");
      const Index rows = exchange.received_rows(e);
      gates.add(own.gate.weight(), own.gate.adapter(), rows);
      ups.add(own.up.weight(), own.up.adapter(), rows);
      downs.add(own.down.weight(), own.down.adapter(), rows);
    }
    const Placement data = is_split ? Fanout::placement : Replicate::placement;
    const detail::LocalMatrix opened = gates(x, data);
    const detail::LocalMatrix values = ups(x, data);
    const auto activate = [&](auto function) {
      return detail::map_matrices<T>(context, function, opened, values);
    };
    return downs(detail::with_gated(experts.front().activation_, activate), data);
  }

 private:
  static Scope part(const Scope& s, const char* name, const GatedMlpOptions& options) {
    return options.fused ? (s / name).part_of(s / "gate_up_proj") : s / name;
  }

  Activation activation_;
};

}  // namespace zeropar
